"""The tightest of a process's control groups counts, under either version."""

import json
import math
import os

import psutil
import pytest
import torch

from sglang_cohere.cli.main import run
from sglang_cohere.cpu import container, threads
from sglang_cohere.evals.random_model import SMALL
from support.host.cgroups import GIB, cpus, enter, memory, write_groups
from support.models import write_config

both_versions = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture
def within(tmp_path, monkeypatch):
    return lambda *groups, **top: enter(write_groups(tmp_path, *groups, **top), monkeypatch.setattr)


@both_versions
@pytest.mark.parametrize("tight", ["", "slurm", "slurm/job", "slurm/job/step"])
def test_limit_on_any_ancestor_counts_and_a_neighbours_does_not(within, version, tight):
    groups = dict.fromkeys(["", "slurm", "slurm/job"], memory(version, 0.75) | cpus(version, 8))
    groups["slurm/job/step"] = memory(version) | cpus(version)
    groups["slurm/other"] = groups["other"] = memory(version, 0.125) | cpus(version, 1)
    groups[tight] = memory(version, 0.5) | cpus(version, 2.5)
    within(version, "/slurm/job/step", groups)
    assert (container.free_memory(), container.cpu_quota()) == (GIB / 2, 2.5)


@both_versions
def test_what_others_use_of_an_ancestor_is_not_free_but_its_page_cache_is(within, version):
    groups = {"a": memory(version, 8, used=8, cached=0.25), "a/b": memory(version, 1)}
    within(version, "/a/b", groups)
    assert container.free_memory() == GIB / 4


@both_versions
@pytest.mark.parametrize(("own", "limit"), [("", 0.5), ("/inner", 0.25)])
def test_mount_that_begins_at_the_containers_group_is_followed(within, version, own, limit):
    top = r"/machine.slice/a\x2db.scope"
    within(version, top + own, {"": memory(version, 0.5), "inner": memory(version, 0.25)}, top=top)
    assert container.free_memory() == limit * GIB


@pytest.mark.parametrize(
    ("version", "files"),
    [(2, {"memory.high": GIB // 2}), (1, {"memory.stat": f"hierarchical_memory_limit {GIB // 2}"})],
)
def test_throttling_limit_and_that_of_an_unseen_ancestor_count(within, version, files):
    within(version, "/", {"": memory(version) | files})
    assert container.free_memory() == GIB / 2


@pytest.mark.parametrize("version", [1, 2, None])
def test_without_limits_the_machine_counts(within, tmp_path, monkeypatch, version):
    enter(tmp_path, monkeypatch.setattr)
    if version:
        within(version, "/a", {"a": memory(version, used=1) | cpus(version)})
    assert container.cpu_quota() == math.inf
    assert container.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.2)


@both_versions
def test_threads_stay_within_a_nested_quota(within, monkeypatch, version):
    within(version, "/a/b", {"a": cpus(version, 3.5), "a/b": cpus(version)})
    for name in ("OMP_NUM_THREADS", "SGLANG_CPU_OMP_THREADS_BIND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9016)))
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    threads.claim_cores(0, 1)
    assert counts == [3]


@both_versions
def test_plan_is_made_for_a_nested_limit(within, tmp_path, capsys, version):
    within(version, "/a/b", {"a": memory(version, 1, used=0.25), "a/b": memory(version)})
    run(["plan", str(write_config(tmp_path / "model", SMALL)), "--json"])
    assert json.loads(capsys.readouterr().out)["device_bytes"] == 0.75 * GIB
