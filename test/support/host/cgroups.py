"""Control groups as the kernel shows them, in a folder."""

from pathlib import Path

from sglang_cohere.cpu import container

GIB = 2**30


def write_groups(folder, version, own, groups, top="/"):
    """`groups` has the files of each group, by its path below the mount, whose top is `top`."""
    mount = folder / "c groups"
    for group, files in groups.items():
        (mount / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (mount / group / name).write_text(f"{text}\n")
    system = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct,memory"
    place = " ".join(str(p).replace("\\", r"\134").replace(" ", r"\040") for p in (top, mount))
    mounts = f"1 0 8:1 / / rw - ext4  rw\n2 1 0:3 {place} rw shared:9 - {system}\n"
    (folder / "mountinfo").write_text(mounts)
    line = f"0::{own}" if version == 2 else f"5:cpuset:/other\n4:cpu,cpuacct,memory:{own}\n0::/"
    (folder / "cgroup").write_text(f"{line}\n")
    return folder


def memory(version, limit=None, used=0, cached=0):
    """One group's files. Sizes are in GiB."""
    used, half = int(used * GIB), int(cached * GIB / 2)
    if version == 2:
        return {
            "memory.max": int(limit * GIB) if limit else "max",
            "memory.high": "max",
            "memory.current": used,
            "memory.stat": f"anon 1\nactive_file {half}\ninactive_file {half}",
        }
    return {
        "memory.limit_in_bytes": int(limit * GIB) if limit else 2**63 - 4096,
        "memory.usage_in_bytes": used,
        "memory.stat": f"active_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}",
    }


def cpus(version, count=None):
    if version == 2:
        return {"cpu.max": f"{int(count * 50000) if count else 'max'} 50000"}
    return {"cpu.cfs_quota_us": int(count * 50000) if count else -1, "cpu.cfs_period_us": 50000}


def enter(folder, set_attribute=setattr):
    set_attribute(container, "_PROCESS", Path(folder))
    set_attribute(container, "_USUAL_MOUNT", Path(folder) / "usual")


def free_memory_as_sglang_sees_it(folder):
    """Call it in a fresh process. The result is the GiB from which the KV pool is sized."""
    from sglang.srt.plugins import load_plugins

    enter(folder)
    load_plugins()
    from sglang.srt.runtime_context import publish
    from sglang.srt.utils import get_available_gpu_memory

    from support.host.resolving import resolved_arguments

    publish(resolved_arguments("dummy", []), role="tokenizer")
    return get_available_gpu_memory("cpu", 0)


def resolve_within(folder, path):
    """Call it in a fresh process."""
    from sglang.srt.plugins import load_plugins

    from support.host.resolving import resolved_arguments

    enter(folder)
    load_plugins()
    resolved_arguments(str(path), [])
