"""The instruction sets that code is generated for, and the description of this host."""

import dataclasses
import functools
import os
import pathlib

from pallas_kernels import device


@dataclasses.dataclass(frozen=True)
class Target:
    """What LLVM generates code for, and what planning assumes."""

    device: device.Cpu
    triple: str
    cpu: str
    features: str = ""


AVX2 = Target(device.AVX2, "x86_64-unknown-linux-gnu", "x86-64-v3")
AVX512 = Target(device.AVX512, "x86_64-unknown-linux-gnu", "x86-64-v4")
NEON = Target(device.NEON, "aarch64-unknown-linux-gnu", "generic", "+neon")


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        kind = device.NEON
    elif features.get("avx512bw") and features.get("avx512vl"):
        kind = device.AVX512
    else:
        kind = device.AVX2 if features.get("avx2") else device.SSE
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    caches = _data_caches()
    described = dataclasses.replace(kind, l1=caches.get(1, kind.l1), l2=caches.get(2, kind.l2), cores=cores)
    return Target(described, triple, llvm.get_host_cpu_name(), features.flatten())


def _data_caches() -> dict[int, int]:
    """Bytes by level, as Linux lists them; empty elsewhere."""
    sizes = {}
    for size in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            sizes[int(size.with_name("level").read_text())] = int(size.read_text().strip().rstrip("K")) << 10
    return sizes
