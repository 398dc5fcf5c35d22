"""What this process's control groups allow: a container's, a systemd unit's or a Slurm job's."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")
_USUAL_MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """The CPUs' worth of time that the tightest group allows."""
    return min(map(_quota, _groups("cpu")))


def free_memory() -> int:
    """The bytes that this process can still take, from the machine and from every group."""
    return int(min(psutil.virtual_memory().available, *map(_room, _groups("memory"))))


def _quota(group: Path) -> float:
    words = _words(group / "cpu.max") or [
        *_words(group / "cpu.cfs_quota_us"),
        *_words(group / "cpu.cfs_period_us"),
    ]
    if len(words) != 2 or words[0] in ("max", "-1"):
        return math.inf
    return int(words[0]) / int(words[1])


def _room(group: Path) -> float:
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    # Above memory.high a process is not killed, but it stalls.
    limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    # Version 1 also tells of the ancestors that a container cannot see.
    limit = min([counts.get("hierarchical_memory_limit", math.inf), *limits])
    used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
    # The page cache counts as used, but gives way at the limit.
    cached = sum(
        counts.get(f"total_{kind}", counts.get(kind, 0))
        for kind in ("active_file", "inactive_file")
    )
    return max(limit - max(used - cached, 0), 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, under cgroup v2 and v1."""
    # A sandbox may show its limits there and list no mount.
    yield from (_USUAL_MOUNT, _USUAL_MOUNT / controller)
    for membership in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for top, mount in _mounts(controller if controllers else None):
            # A container's mount may show only the part of the tree from its own group down.
            own = Path(path).relative_to(top) if Path(path).is_relative_to(top) else Path()
            yield from (mount / group for group in (own, *own.parents))


def _mounts(controller: str | None) -> Iterator[tuple[Path, Path]]:
    """Each mount's top group and its folder. Version 2 has one tree, and so no controller."""
    for line in _text(_PROCESS / "mountinfo").splitlines():
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind == ("cgroup" if controller else "cgroup2") and (
            not controller or controller in options.split(",")
        ):
            top, folder = map(_unescaped, place.split(" ")[3:5])
            yield Path(top), Path(folder)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _numbers(group: Path, *names: str) -> list[int]:
    return [int(word) for name in names for word in _words(group / name) if word.isdecimal()]


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """A group lacks the files of the other version, and of controllers that are off."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
