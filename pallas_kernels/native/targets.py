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

    @property
    def dots(self) -> dict[tuple[str, int], str]:
        """The intrinsic for each dot-product instruction, by its factors' dtype and how many it adds."""
        return _dots(self.device.name, self.features.split(","))


def _dots(family: str, features: list[str]) -> dict[tuple[str, int], str]:
    # Arm's bfdot is left out because it rounds to odd, and the dots of uint8 with int8 because they serve
    # only that pair; int16 holds both.
    table = {
        ("sse", ""): {("int16", 2): "x86.sse2.pmadd.wd"},
        ("avx2", ""): {("int16", 2): "x86.avx2.pmadd.wd"},
        ("avx2", "+avxvnni"): {("int16", 2): "x86.avx512.vpdpwssd.256"},
        ("avx512", ""): {("int16", 2): "x86.avx512.pmaddw.d.512"},
        ("avx512", "+avx512vnni"): {("int16", 2): "x86.avx512.vpdpwssd.512"},
        ("avx512", "+avx512bf16"): {("bfloat16", 2): "x86.avx512bf16.dpbf16ps.512"},
        ("neon", "+dotprod"): {
            ("int8", 4): "aarch64.neon.sdot.v4i32.v16i8",
            ("uint8", 4): "aarch64.neon.udot.v4i32.v16i8",
        },
    }
    present = [
        dots for (name, feature), dots in table.items() if name == family and feature in ("", *features)
    ]
    return {key: f"llvm.{name}" for dots in present for key, name in dots.items()}


def target(kind: device.Cpu, triple: str, cpu: str, features: str = "") -> Target:
    dots = tuple(_dots(kind.name, features.split(",")))
    return Target(dataclasses.replace(kind, model=cpu, dots=dots), triple, cpu, features)


AVX2 = target(device.AVX2, "x86_64-unknown-linux-gnu", "x86-64-v3")
AVX512 = target(device.AVX512, "x86_64-unknown-linux-gnu", "x86-64-v4")
NEON = target(device.NEON, "aarch64-unknown-linux-gnu", "generic", "+neon")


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
    return target(described, triple, llvm.get_host_cpu_name(), features.flatten())


def _data_caches() -> dict[int, int]:
    """Bytes by level, as Linux lists them; empty elsewhere."""
    sizes = {}
    for size in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            sizes[int(size.with_name("level").read_text())] = int(size.read_text().strip().rstrip("K")) << 10
    return sizes
