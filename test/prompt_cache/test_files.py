"""The folder of blocks, whatever happens to it."""

import os
import shutil
import stat
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.host.cpu.prompt_cache.files import BlockFiles

SIZE = 1000


def name(number):
    return f"{number:064x}.global"


def content(number):
    return memoryview(bytes([number]) * SIZE)


def read(files, number):
    buffer = memoryview(bytearray(SIZE))
    return buffer if files.read(name(number), buffer) else None


def test_block_is_private_and_comes_back(tmp_path):
    files = BlockFiles(tmp_path / "new" / "prompts", 10**6)
    assert files.write(name(1), content(1), time.time_ns())
    assert (read(files, 1), read(files, 2)) == (content(1), None)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


@given(st.integers(0, SIZE + 31), st.booleans())
def test_changed_or_cut_file_is_dropped(tmp_path, place, is_cut):
    files = BlockFiles(tmp_path, 10**6)
    files.write(name(1), content(1), 0)
    data = bytearray((file := tmp_path / name(1)).read_bytes())
    data[place] ^= 1
    file.write_bytes(data[:place] if is_cut else data)
    assert (read(files, 1), file.exists()) == (None, False)


def test_file_under_another_blocks_name_is_dropped(tmp_path):
    files = BlockFiles(tmp_path, 10**6)
    files.write(name(1), content(1), 0)
    (tmp_path / name(1)).rename(tmp_path / name(2))
    assert read(files, 2) is None


def test_servers_share_the_bound_and_drop_what_was_used_longest_ago(tmp_path):
    (tmp_path / "notes.txt").write_text("Not ours.")
    os.utime(tmp_path / "notes.txt", (0, 0))
    servers = [BlockFiles(tmp_path, 10 * SIZE) for _ in range(2)]
    for number in range(40):
        assert servers[number % 2].write(name(number), content(number), number)
        assert servers[0].mark_used(name(0), 1000)
        assert sum(file.stat().st_size for file in tmp_path.glob("*.global")) <= 10 * SIZE
    kept = [number for number in range(40) if servers[0].has(name(number))]
    assert kept == [0, *range(32, 40)]
    assert (len(kept), (tmp_path / "notes.txt").exists()) == (servers[0].holds(SIZE), True)


def test_what_a_killed_writer_left_is_removed(tmp_path):
    for stem in ("old", "new"):
        (tmp_path / f"{stem}.partial").write_bytes(b"half")
    os.utime(tmp_path / "old.partial", (0, 0))
    BlockFiles(tmp_path, 10**6).write(name(1), content(1), 0)
    assert sorted(file.name for file in tmp_path.iterdir()) == [name(1), "new.partial"]


@pytest.mark.parametrize("trouble", ["full", "no folder"])
def test_disk_that_takes_nothing_is_reported_once(tmp_path, monkeypatch, caplog, trouble):
    (tmp_path / "file").touch()
    if trouble == "full":
        usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    files = BlockFiles(tmp_path / "file" / "prompts" if trouble == "no folder" else tmp_path, 10**6)
    assert [files.write(name(n), content(n), 0) for n in range(3)] == [False] * 3
    assert (caplog.text.count("cannot keep prompts"), len(list(tmp_path.iterdir()))) == (1, 1)


def test_folder_may_be_deleted_at_any_time(tmp_path):
    files = BlockFiles(tmp_path / "prompts", 10**6)
    files.write(name(1), content(1), 0)
    shutil.rmtree(tmp_path / "prompts")
    files.write(name(2), content(2), 0)
    assert files.write(name(3), content(3), 0)
    assert (read(files, 1), read(files, 3)) == (None, content(3))
