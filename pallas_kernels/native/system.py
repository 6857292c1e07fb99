"""What the operating system says of the processor. Whatever it does not say is left out."""

import contextlib
import ctypes
import math
import os
import pathlib
import re
import sys
from collections.abc import Iterator, Set

_CPUINFO = pathlib.Path("/proc/cpuinfo")
_CPUS = pathlib.Path("/sys/devices/system/cpu")
_CGROUPS, _OWN_CGROUPS = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")
# Linux's arch_prctl on x86-64, its ARCH_REQ_XCOMP_PERM, and XFEATURE_XTILEDATA.
_REQUEST_TILES = 158, 0x1023, 18


def grants_tiles() -> bool:
    """Asks that this process may use AMX, or else its first tile would kill it. For x86-64 alone.

    Linux refuses before 5.16, in some sandboxes, and while any thread has too small a stack for signals.
    """
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES))


def affinity() -> set[int]:
    """The logical CPUs that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def pool_size() -> int | None:
    """The threads that XLA's pool is told to have, read as by its `DefaultThreadPoolSize`."""
    for name in ("PJRT_NPROC", "NPROC"):
        with contextlib.suppress(KeyError, ValueError):
            return max(int(os.environ[name]), 1)
    return None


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


def data_caches(cpus: Set[int], threads: int, root: pathlib.Path = _CPUS) -> dict[int, int]:
    """The bytes at each level that each of `threads` can count on, on whichever of `cpus` it runs.

    Our own threads share an L1 or an L2, if they are too many to have a core each. Beyond that, so does
    whatever else the machine runs.
    """
    shares: dict[int, int] = {}
    for cpu in cpus:
        for level, size, sharers in _caches(root / f"cpu{cpu}" / "cache"):
            ours = math.ceil(len(sharers & cpus) * threads / len(cpus))
            share = size // max(ours if level <= 2 else len(sharers), 1)
            shares[level] = min(share, shares.get(level, share))
    return shares


def _caches(folder: pathlib.Path) -> Iterator[tuple[int, int, set[int]]]:
    """The level, bytes and CPUs of each data cache. A virtual machine may list 0, or leave a file out."""
    for cache in folder.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            names = "type", "level", "size", "shared_cpu_map"
            kind, level, size, mask = ((cache / name).read_text().strip() for name in names)
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))) > 0:
                bits = f"{int(mask.replace(',', ''), 16):b}"[::-1]
                yield int(level), kibibytes << 10, {cpu for cpu, bit in enumerate(bits) if bit == "1"}
