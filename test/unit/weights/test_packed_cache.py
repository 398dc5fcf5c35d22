"""An entry is private, and is used only while it is whole and its checkpoint is unchanged."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from sglang_cohere.cpu import snapshots
from sglang_cohere.cpu.experts import PackedExperts
from sglang_cohere.cpu.matrices.storage import Storage
from sglang_cohere.settings import PACKED_CACHE, PACKED_CACHE_GB
from sglang_cohere.spec import ExpertsSpec
from sglang_cohere.weights import cache, packed_cache
from sglang_cohere.weights.packed_cache import Entry, packed_folder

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
    monkeypatch.setattr(packed_cache, "LAYOUT_VERSION", snapshots.LAYOUT_VERSION + 1)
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
    file.chmod(0o600)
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


def test_write_clears_away_the_copy_of_a_checkpoint_that_is_gone(saved, tmp_path):
    root = saved.folder.parent
    other = saved.file.rename(tmp_path / "other.safetensors")
    (entry := Entry(root, [other], "")).write({"weight": VALUES})
    assert list(root.iterdir()) == [entry.folder]


def modes(folder):
    """Those of the folders, and those of the files."""
    paths = [folder, *folder.rglob("*")]
    return [{p.stat().st_mode & 0o777 for p in paths if p.is_dir() == d} for d in (True, False)]


@pytest.mark.parametrize("setting", ["", "{}/on/another/disk"])
def test_entry_is_private_and_read_only_under_any_umask(saved, own_cache, monkeypatch, setting):
    monkeypatch.setenv(PACKED_CACHE.name, setting.format(own_cache))
    umask = os.umask(0)
    try:
        Entry(packed_folder(), [saved.file], "").write({"weight": VALUES})
        saved.file.touch()  # The record is then written again.
        assert Entry(packed_folder(), [saved.file], "").read()
    finally:
        os.umask(umask)
    assert modes(own_cache) == [{0o700}, {0o400}]


def write_as_released(folder, checkpoint):
    folder.mkdir(parents=True)
    (folder / "weights.pt").write_bytes(b"weights")
    (folder / "record.json").write_text(
        json.dumps({"writer": "a", "stamps": {str(checkpoint): []}})
    )


@pytest.mark.parametrize("setting", ["", "0"])
def test_what_the_release_left_open_is_closed(saved, own_cache, monkeypatch, setting):
    for name in (f"packed/{'a' * 32}", f"gguf-headers/{'a' * 16}"):
        write_as_released(own_cache / name, saved.file)
    for path in (own_cache, *own_cache.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (own_cache / "link").symlink_to(saved.file)
    saved.file.chmod(0o644)
    monkeypatch.setenv(PACKED_CACHE.name, setting)
    packed_folder()
    (own_cache / "link").unlink()
    assert modes(own_cache) == [{0o700}, {0o600}]
    assert saved.file.stat().st_mode & 0o777 == 0o644


def test_any_start_clears_away_what_the_release_left_and_nothing_else(saved):
    root = saved.folder.parent
    root.chmod(0o755)
    for name in ("a" * 32, ".partial-old/x", "mine"):
        write_as_released(root / name, saved.file)
    (root / ("f" * 32)).mkdir()
    assert saved.entry().read()
    kept = {saved.folder.name, "mine", "f" * 32}
    assert {path.name for path in root.iterdir()} == kept
    assert root.stat().st_mode & 0o777 == 0o755


def write_aged(saved, *settings):
    """Earlier launches have used these entries, in this order."""
    for age, name in enumerate(settings):
        saved.entry(name).write({"weight": VALUES})
        os.utime(saved.entry(name).folder, (age, age))


def present(saved):
    return "".join(name for name in "abcd" if saved.entry(name).folder.exists())


def bound_at(entries, monkeypatch):
    monkeypatch.setenv(PACKED_CACHE_GB.name, str(entries * VALUES.nbytes / 1e9))


def test_entry_used_longest_ago_gives_way_and_its_server_keeps_the_weights(saved, monkeypatch):
    shutil.rmtree(saved.folder)
    write_aged(saved, "b")
    mapped = saved.entry("b").read()["weight"]
    write_aged(saved, "a", "b", "c")
    saved.entry("a").read()
    bound_at(3.5, monkeypatch)
    saved.entry("d").write({"weight": VALUES})
    assert present(saved) == "acd"
    assert torch.equal(mapped, VALUES)


def test_bound_holds_with_no_setting(saved):
    write_aged(saved, "a", "b")
    for name in "ab":
        (weights := saved.entry(name).folder / "weights.pt").chmod(0o600)
        os.truncate(weights, 30 * 10**9)  # A hole, which takes no space.
    saved.entry().read()
    assert present(saved) == "b"


def test_entries_that_are_claimed_or_belong_to_this_launch_stay(saved, monkeypatch):
    write_aged(saved, "a", "b")
    bound_at(0.5, monkeypatch)
    with saved.entry("a").claimed():
        saved.entry("c").write({"weight": VALUES})
        saved.entry("d").write({"weight": VALUES})
    assert present(saved) == "acd"


def test_old_entries_give_way_on_a_full_disk(saved, monkeypatch):
    write_aged(saved, "a", "b")
    size = cache.bytes_in(saved.folder.parent) + 2**30 + VALUES.nbytes // 2

    def usage(root):
        return SimpleNamespace(free=size - cache.bytes_in(root))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    saved.entry("c").write({"weight": VALUES})
    assert present(saved) == "bc"


@pytest.mark.parametrize("value", ["lots", "0", "-1", "nan"])
def test_bound_that_is_no_size_is_refused(saved, monkeypatch, value):
    monkeypatch.setenv(PACKED_CACHE_GB.name, value)
    with pytest.raises(
        ValueError, match=f"{PACKED_CACHE_GB.name}={value} is not a positive number"
    ):
        saved.entry()


WRITER = """
import pathlib, sys
from sglang_cohere.weights.cache import new_folder
with new_folder(pathlib.Path(sys.argv[1])) as staging:
    (staging / "weights.pt").write_bytes(b"half")
    print(staging, flush=True)
    input()
"""


@contextlib.contextmanager
def writing(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITER, folder], **pipes) as writer:
        try:
            yield writer, Path(writer.stdout.readline().strip()) / "weights.pt"
        finally:
            writer.kill()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_half_written_entry_stays_exactly_as_long_as_its_writer_lives(saved, stop):
    with writing(saved.entry("a").folder) as (writer, half):
        os.utime(half, (0, 0))
        saved.entry().read()
        assert half.exists()
        assert half.parents[1].stat().st_mode & 0o777 == 0o700
        half.touch()
        writer.send_signal(stop)
        writer.wait()
    saved.entry().read()
    assert list(saved.folder.parent.iterdir()) == [saved.folder]


COUNTER = """
import pathlib, sys
from sglang_cohere.weights.cache import claimed
count = pathlib.Path(sys.argv[1])
for _ in range(200):
    with claimed(count), claimed(count):
        count.write_text(str(int(count.read_text()) + 1))
"""


def test_only_one_process_at_a_time_has_a_claim(tmp_path):
    (count := tmp_path / "count").write_text("0")
    others = [subprocess.Popen([sys.executable, "-c", COUNTER, count]) for _ in range(3)]
    assert [other.wait() for other in others] == [0, 0, 0]
    assert count.read_text() == "600"
    assert list(tmp_path.iterdir()) == [count]


def test_small_copies_are_private_and_have_a_bound(saved, own_cache):
    folders = [cache.folder_made_from("drafts", [saved.file], number) for number in range(3)]
    for age, folder in enumerate(folders):
        with cache.new_folder(folder) as staging, (staging / "weights").open("wb") as file:
            file.truncate(2 * 10**9)
        os.utime(folder, (age, age))
    assert modes(own_cache) == [{0o700}, {0o600}]
    cache.folder_made_from("drafts", [saved.file], 0)
    assert [folder.exists() for folder in folders] == [True, False, True]


def test_variable_moves_the_cache_or_switches_it_off(monkeypatch, own_cache, tmp_path):
    expected = {"": own_cache / "packed", "0": None, str(tmp_path): tmp_path}
    for value, folder in expected.items():
        monkeypatch.setenv(PACKED_CACHE.name, value)
        assert packed_folder() == folder
