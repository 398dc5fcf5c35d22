"""An entry is used only while it is whole and its checkpoint is unchanged."""

import os
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from sglang_cohere.cpu import snapshots
from sglang_cohere.cpu.experts import PackedExperts
from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.spec import ExpertsSpec
from sglang_cohere.weights import packed_cache
from sglang_cohere.weights.packed_cache import SETTING, Entry, packed_folder

VALUES = torch.arange(50_000.0)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_cache, "_PIECE_BYTES", VALUES.nbytes // 5)
    file = tmp_path / "model.safetensors"
    file.write_bytes(b"weights")

    def entry(settings="int4"):
        return Entry(tmp_path / "cache", [file], settings)

    entry().write({"weight": VALUES})
    return SimpleNamespace(file=file, entry=entry, folder=entry().folder)


def test_entry_is_mapped_and_a_write_to_it_stays_in_the_process(saved):
    weight = saved.entry().read()["weight"]
    assert torch.equal(weight, VALUES)
    assert str(saved.folder / "weights.pt") in Path("/proc/self/maps").read_text()
    weight.zero_()
    assert torch.equal(saved.entry().read()["weight"], VALUES)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_every_expert_is_mapped_before_a_token_chooses_it(saved, quantization):
    spec = ExpertsSpec(8, 2, True, True, 0, 1, frozenset(), 0)
    layer = PackedExperts(spec, Storage(torch.bfloat16, quantization), 1024, range(8), range(1024))
    entry = saved.entry("experts")
    entry.write(snapshots.snapshot_of(layer))
    snapshots.restore(layer, snapshot := entry.read())
    (mapping,) = (m for m in psutil.Process().memory_maps() if str(entry.folder) in m.path)
    assert mapping.rss >= snapshots.bytes_of(snapshot)


def test_other_settings_have_an_entry_of_their_own(saved):
    assert saved.entry("int8").read() is None
    saved.entry("int8").write({"weight": -VALUES})
    assert torch.equal(saved.entry().read()["weight"], VALUES)


def test_other_content_of_the_same_size_and_date_is_noticed(saved, caplog):
    before = saved.file.stat()
    while saved.file.stat().st_ctime_ns == before.st_ctime_ns:
        saved.file.write_bytes(b"trained")
    os.utime(saved.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert saved.entry().read() is None
    assert f"{saved.file} has changed" in caplog.text
    assert not saved.folder.exists()


def test_same_content_in_a_new_file_is_read_once_and_keeps_the_entry(saved, monkeypatch):
    shutil.copy(saved.file, saved.file.with_suffix(".new")).replace(saved.file)
    read = []
    digest = packed_cache._digest
    monkeypatch.setattr(packed_cache, "_digest", lambda file: read.append(file) or digest(file))
    assert saved.entry().read()
    assert saved.entry().read()
    assert read.count(saved.file) == 1


def test_entry_of_another_layout_is_dropped(saved, monkeypatch, caplog):
    monkeypatch.setattr(packed_cache, "_layout_version", lambda: "the next")
    assert saved.entry().read() is None
    assert "another version" in caplog.text


DAMAGE = {
    "one byte": lambda data: data[: len(data) // 2] + b"\xff" + data[len(data) // 2 + 1 :],
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "other JSON": lambda data: b"[1]",
    "gone": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["weights.pt", "record.json"])
def test_damaged_entry_is_made_again(saved, name, damage):
    file = saved.folder / name
    if DAMAGE[damage]:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    else:
        file.unlink()
    assert saved.entry().read() is None
    saved.entry().write({"weight": VALUES})
    assert torch.equal(saved.entry().read()["weight"], VALUES)


def test_write_that_fails_midway_leaves_nothing(saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (VALUES.nbytes // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="the write failed"):
            saved.entry("int8").write({"weight": VALUES})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(saved.folder.parent.iterdir()) == [saved.folder]


def test_write_does_not_take_the_last_of_a_disk(saved, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(OSError, match="would fill the disk"):
        saved.entry("int8").write({"weight": VALUES})


def test_checkpoint_that_changes_while_it_loads_gets_no_entry(saved):
    entry = saved.entry("int8")
    saved.file.write_bytes(b"more weights")
    with pytest.raises(OSError, match="changed while"):
        entry.write({"weight": VALUES})


def test_second_of_two_racing_writers_reads_the_first_ones_entry(saved):
    saved.entry().write({"weight": -VALUES})
    assert torch.equal(saved.entry().read()["weight"], VALUES)


def test_write_clears_away_what_no_start_can_use_and_nothing_else(saved, tmp_path):
    root = saved.folder.parent
    for name in (".partial-old/x", ".partial-new/x", "f" * 32):
        (root / name).mkdir(parents=True)
        (root / name / "weights.pt").touch()
    os.utime(root / ".partial-old/x/weights.pt", (0, 0))
    other = saved.file.rename(tmp_path / "other.safetensors")
    (entry := Entry(root, [other], "")).write({"weight": VALUES})
    assert set(root.iterdir()) == {entry.folder, root / ".partial-new", root / ("f" * 32)}


def test_variable_moves_the_cache_or_switches_it_off(monkeypatch, own_cache, tmp_path):
    expected = {"": own_cache / "packed", "0": None, str(tmp_path): tmp_path}
    for value, folder in expected.items():
        monkeypatch.setenv(SETTING, value)
        assert packed_folder() == folder
