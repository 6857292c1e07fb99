"""The instruction sets that code is generated for, and the description of this host."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping

from pallas_kernels.native import system
from pallas_kernels.planning import device, instructions

# The first part of a triple, for the 64-bit little-endian processors that the runtime is written for.
_X86 = ("x86_64", "x86_64h", "amd64")
_ARM = ("aarch64", "arm64", "arm64e")

# LLVM turns an x86 instruction set off with any feature that it builds on, which a virtual machine may hide.
_BENEATH_AVX2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2"})
_BENEATH = {"avx2": _BENEATH_AVX2, "avx512": _BENEATH_AVX2 | {"fma", "f16c", "avx512f", "avx512bw"}}

# The Arm extensions that LLVM may select in a kernel or the runtime, by its names and by Linux's. It takes
# them from the processor's name, although a virtual machine, the firmware or the kernel may withhold them.
_ARM_EXTENSIONS = {
    "bf16": "bf16",
    "dotprod": "asimddp",
    "fp16fml": "asimdfhm",
    "fullfp16": "asimdhp",
    "i8mm": "i8mm",
    "lse": "atomics",
    "rcpc": "lrcpc",
    "rdm": "asimdrdm",
    "sha3": "sha3",
    "sve": "sve",
    "sve2": "sve2",
}

# Most cores start two multiply-adds of whole vectors in a cycle. These are the others: those
# that take a vector in two halves, and Arm's wide ones.
_ONE_MULTIPLIER = {
    ("znver1", 32),
    ("znver4", 64),
    ("icelake-client", 64),
    ("tigerlake", 64),
    ("rocketlake", 64),
}
_FOUR_MULTIPLIERS = ("apple-", "cortex-x", "grace", "neoverse-v")
# Its L3 serves only a few cores, and is close to them.
_ZEN_L3_BYTES_PER_CYCLE = 16
_AMX = frozenset({"amx-tile", "amx-bf16", "amx-int8"})


@dataclasses.dataclass(frozen=True)
class Target:
    """What LLVM generates code for, and what planning assumes. Unless it `has_amx`, tiles are in software."""

    device: device.Cpu
    triple: str
    cpu: str
    features: str = ""
    has_amx: bool = False

    @property
    def has_mask_registers(self) -> bool:
        """Whether a mask costs a store nothing, even one that narrows integers, as with AVX-512."""
        return _stated(self.features).get("avx512f", self.device.name == "avx512")

    @property
    def converts_to_bf16(self) -> bool:
        """Whether one instruction rounds a vector of f32s. It takes subnormals for zeros."""
        return self.device.vector_bytes == 64 and _stated(self.features).get("avx512bf16", False)

    @property
    def is_supported(self) -> bool:
        """Whether code can be generated for it. The runtime needs POSIX threads."""
        return _architecture(self.triple) in _X86 + _ARM and "windows" not in self.triple

    @property
    def required_features(self) -> set[str]:
        return {name for name, is_on in _stated(self.features).items() if is_on}

    def with_tiles(self, has_amx: bool) -> "Target":
        """The same target, for which plans may use a matrix unit."""
        dots = *self.device.dots, *(row for row in instructions.DOTS if row.family == "amx")
        own = dataclasses.replace(self.device, dots=tuple(dict.fromkeys(dots)))
        return dataclasses.replace(self, device=own, has_amx=has_amx)

    def lacks(self, triple: str, features: Collection[str]) -> list[str]:
        """The features, or the architecture, that code for `triple` needs and this processor lacks."""
        if (_architecture(triple) in _X86) != (_architecture(self.triple) in _X86):
            return [_architecture(triple)]
        return sorted(name for name in features if not _stated(self.features).get(name, name == "neon"))


@functools.cache
def _stated(features: str) -> Mapping[str, bool]:
    """Parses LLVM's string of features into on or off by name. As in LLVM, the last mention holds."""
    return {feature[1:]: feature[0] == "+" for feature in features.split(",") if feature}


def _architecture(triple: str) -> str:
    return triple.partition("-")[0]


def _dots(family: str, cpu: str, features: str) -> tuple[instructions.Instruction, ...]:
    stated = dict(_stated(features))
    if not all(stated.get(feature, True) for feature in _BENEATH.get(family, ())):
        return ()
    # vdpbf16ps does the work of two FMAs. AMD's cores issue it as often as one FMA; Intel's are reported to
    # take twice as long as for the two. Only AMD has SSE4a, which tells of a model that LLVM cannot name.
    if not (cpu.startswith("znver") or stated.get("sse4a")):
        stated["avx512bf16"] = False
    present = (
        row for row in instructions.DOTS if row.family == family and stated.get(row.feature, not row.feature)
    )
    return tuple({(row.operands, row.mixes): row for row in present}.values())


def target(kind: device.Cpu, triple: str, cpu: str, features: str = "") -> Target:
    described = dataclasses.replace(kind, model=cpu, dots=_dots(kind.name, cpu, features))
    if cpu.startswith("znver"):
        described = dataclasses.replace(described, l3_bytes_per_cycle=_ZEN_L3_BYTES_PER_CYCLE)
    if cpu.startswith(_FOUR_MULTIPLIERS):
        described = dataclasses.replace(described, multipliers=4)
    if (cpu, kind.vector_bytes) in _ONE_MULTIPLIER:
        described = dataclasses.replace(described, multipliers=1)
    return Target(described, triple, cpu, features)


SSE = target(device.SSE, "x86_64-unknown-linux-gnu", "x86-64")
AVX2 = target(device.AVX2, "x86_64-unknown-linux-gnu", "x86-64-v3")
AVX512 = target(device.AVX512, "x86_64-unknown-linux-gnu", "x86-64-v4")
NEON = target(device.NEON, "aarch64-unknown-linux-gnu", "generic", "+neon")


def detect(triple: str, cpu: str, features: Mapping[str, bool], listed: Collection[str] = ()) -> Target:
    """The target for a machine, with the usual caches and cores of its kind.

    Args:
      triple: LLVM's triple for the process.
      cpu: LLVM's name for the processor.
      features: what LLVM finds there, and what it finds missing.
      listed: on aarch64, the features that Linux lists.
    """
    if _architecture(triple) in _X86:
        kind = _x86_kind(features)
    elif _architecture(triple) in _ARM:
        kind, features = device.NEON, _arm_features(triple, features, listed)
    else:
        kind = device.OTHER
    # Turning a feature on also turns on those that it builds on, so the missing ones must come last.
    present = [f"+{name}" for name in sorted(features) if features[name]]
    missing = [f"-{name}" for name in sorted(features) if not features[name]]
    return target(kind, triple, cpu, ",".join(present + missing))


def _x86_kind(features: Mapping[str, bool]) -> device.Cpu:
    """The kind of x86, with the registers that LLVM can use.

    Its name, a key in tuning files, is that of the widest kind on offer.
    """
    offered = [device.AVX512] if features.get("avx512bw") and features.get("avx512vl") else []
    offered += [device.AVX2, device.SSE] if features.get("avx2") else [device.SSE]
    usable = next(
        kind for kind in offered if all(features.get(name, True) for name in _BENEATH.get(kind.name, ()))
    )
    return dataclasses.replace(usable, name=offered[0].name)


def _arm_features(triple: str, features: Mapping[str, bool], listed: Collection[str]) -> dict[str, bool]:
    """Completes an Arm's features. LLVM misses the dot products on Linux, and finds nothing on macOS."""
    if "-apple-" in triple:
        return {**features, "dotprod": True}  # Every Mac with Apple's processors has them.
    found = {name: features.get(name, alias in listed) for name, alias in _ARM_EXTENSIONS.items()}
    return {**features, **found}


def offers_amx(host: Target) -> bool:
    """Whether this host has AMX, and its system lets this process use it."""
    return host.required_features >= _AMX and host.device.vector_bytes == 64 and system.grants_tiles()


@functools.cache
def host() -> Target:
    """This machine. AMX waits to be asked for, since its kernels have run only in their software form."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # What llvmlite documents for a system that LLVM cannot query.
        features = {}
    triple = llvm.get_process_triple()
    listed = system.arm_features() if _architecture(triple) in _ARM else ()
    found, cpus = detect(triple, llvm.get_host_cpu_name(), features, listed), system.affinity()
    cores = min(filter(None, [len(cpus), system.quota(), system.pool_size()]))
    sizes = {f"l{level}": size for level, size in system.data_caches(cpus, cores).items() if level <= 3}
    sized = dataclasses.replace(found.device, **sizes, cores=cores, withheld=len(cpus) - cores)  # type: ignore[arg-type]
    found = dataclasses.replace(found, device=sized)
    return found.with_tiles(True) if os.environ.get("CUBEK_AMX") == "1" and offers_amx(found) else found
