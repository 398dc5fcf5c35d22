"""What a container's control group allows and holds."""

import math
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cpu_quota(cgroup: Path = _CGROUP) -> float:
    """The CPUs' worth of time that a container allows, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / files[0]).exists():
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def page_cache_bytes(cgroup: Path = _CGROUP) -> int:
    """File pages that count against a cgroup v2 memory limit, but give way when it is reached."""
    file = cgroup / "memory.stat"
    counts = dict(line.split() for line in file.read_text().splitlines()) if file.exists() else {}
    return int(counts.get("active_file", 0)) + int(counts.get("inactive_file", 0))


def memory_limit(cgroup: Path = _CGROUP) -> float:
    """The bytes that a container may take, under cgroup v2 or v1."""
    for file in (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes"):
        if file.exists():
            return float(file.read_text().replace("max", "inf"))
    return math.inf
