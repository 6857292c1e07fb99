"""What the operating system says of the processor. Whatever it does not say is left out."""

import contextlib
import math
import os
import pathlib
import re

_CPUINFO = pathlib.Path("/proc/cpuinfo")
_CACHES = pathlib.Path("/sys/devices/system/cpu/cpu0/cache")
_CGROUPS, _OWN_CGROUPS = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota(root: pathlib.Path = _CGROUPS, own: pathlib.Path = _OWN_CGROUPS) -> int | None:
    """The cores' worth of time that this process's cgroup and those above it allow, as `docker` sets."""
    groups = [""]
    with contextlib.suppress(OSError):
        groups += re.findall(r"^\d+:(?:|\S*\bcpu\b\S*?):/(.*)$", os.fsdecode(own.read_bytes()), re.MULTILINE)
    limits = []
    for group in {folder for path in map(pathlib.Path, groups) for folder in (path, *path.parents)}:
        # The first and the second version of cgroups. For no limit they say -1 and "max".
        for files in (
            [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")],
            [root / group / "cpu.max"],
        ):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                limits += [math.ceil(allowed / period)] if allowed > 0 else []
    return min(limits, default=None)


def arm_features(cpuinfo: pathlib.Path = _CPUINFO) -> frozenset[str]:
    """Linux's names for the features that every core of an aarch64 has."""
    with contextlib.suppress(OSError):
        if lists := re.findall(r"^Features\s*:(.*)$", cpuinfo.read_text(errors="replace"), re.MULTILINE):
            return frozenset.intersection(*(frozenset(names.split()) for names in lists))
    return frozenset()


def data_caches(folder: pathlib.Path = _CACHES) -> dict[int, int]:
    """Bytes by level, and beyond L2 one core's share. A virtual machine may list 0, or leave a file out."""
    sizes = {}
    for cache in folder.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))) > 0:
                sizes[int(level)] = (kibibytes << 10) // (_sharers(cache) if int(level) > 2 else 1)
    return sizes


def _sharers(cache: pathlib.Path) -> int:
    return max(int((cache / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count(), 1)
