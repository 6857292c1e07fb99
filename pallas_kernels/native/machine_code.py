"""Drives LLVM: IR to machine code, and machine code into this process."""

import collections
import contextlib
import ctypes
import functools
import importlib.resources
import re
import threading
from collections.abc import Iterator, Sequence

import llvmlite
import llvmlite.binding as llvm

from pallas_kernels.native import targets
from pallas_kernels.native.targets import Target
from pallas_kernels.support import versions

with versions.relying_on("llvmlite", llvmlite.__version__):
    # `ModulePassManager.close` reaches an empty `_dispose` of another base class first, and leaks 0.4 MB.
    _dispose = llvm.newpassmanagers.NewPassManager._dispose
    # llvmlite makes every call under one lock. These two take all the time, and need none: LLVM lets threads
    # work side by side on modules of different contexts, each with a target machine of its own.
    _run_passes = llvm.ffi.lib.LLVMPY_RunNewModulePassManager._cfn
    _emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn

# The kernel states its own vectors and unrolling, and `ir.Builder` shares and hoists what it can. These few
# passes give code as fast as all of -O2 does, and halve the time to compile it.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg", "aggressive_dce")
# In instructions. No block of the first length takes over 0.1 s, and kernels below the second are left whole.
_LONGEST_BLOCK, _LARGE_KERNEL = 1000, 4000

# A compiled executable may call a kernel at any time, so none is ever unloaded.
_libraries: list[llvm.ResourceTracker] = []
_lock = threading.Lock()
_idle_machines: collections.defaultdict[Target, list[llvm.TargetMachine]] = collections.defaultdict(list)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # This x86 pass splits a vector copy that follows narrower stores. It aborts the process on some of the
    # loops that pack a stage, and no attribute of a function turns it off.
    llvm.set_option("cubek-jax", "-x86-disable-avoid-SFB")


def _new_machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def _machine(target: Target) -> Iterator[llvm.TargetMachine]:
    """Lends a target machine that no other thread is using."""
    with _lock:
        idle = _idle_machines[target]
        machine = idle.pop() if idle else _new_machine(target)
    try:
        yield machine
    finally:
        idle.append(machine)


def _optimized(ir: str, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    manager = llvm.ModulePassManager()
    for name in _PASSES:
        getattr(manager, f"add_{name}_pass")()
    _run_passes(manager, module, passes)
    _dispose(manager)
    manager.detach()
    return _with_short_blocks(module) if ir.count("\n") > _LARGE_KERNEL else module


def _with_short_blocks(module: llvm.ModuleRef) -> llvm.ModuleRef:
    """Cuts long basic blocks with an empty `asm goto`, which no later pass merges away.

    Selecting instructions takes time cubic in a block's length: 158 s for one dot of 4096 terms.
    """
    lines, ends, block, length = [], {}, "", 0
    for line in str(module).splitlines():
        if label := re.match(r"([\w.-]+):", line):
            block, length = label[1], 0
        elif (
            line.startswith("  %") and " = phi " not in line and (length := length + 1) % _LONGEST_BLOCK == 0
        ):
            ends[block] = f"{block}.cut{length}"
            lines += [f'  callbr void asm sideeffect "", ""() to label %{ends[block]} []', f"{ends[block]}:"]
        lines.append(line)
    # A phi names the block that control came from, which is now the last piece.
    text = re.sub(r", %([\w.-]+) ]", lambda edge: f", %{ends.get(edge[1], edge[1])} ]", "\n".join(lines))
    return llvm.parse_assembly(text, llvm.create_context())


def assembly(ir: str, target: Target) -> str:
    with _machine(target) as machine:
        return machine.emit_assembly(_optimized(ir, target, machine))


def object_code(ir: str, target: Target) -> bytes:
    library = llvm.ffi.lib
    with _machine(target) as machine, llvm.ffi.OutputString() as error:
        if not (buffer := _emit(machine, _optimized(ir, target, machine), 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def source(name: str) -> str:
    """The IR in a file of this package."""
    return importlib.resources.files(__package__).joinpath(name).read_text()


@functools.cache
def _linker() -> llvm.LLJIT:
    """The JIT linker. It keeps 40 KB per object. MCJIT keeps 6, but aborts on some and on missing symbols."""
    return llvm.create_lljit_compiler(_new_machine(targets.host()), use_jit_link=True)


def link(code: bytes, exports: Sequence[str], **imports: int) -> dict[str, int]:
    """Links object code into this process for good, and returns the addresses of `exports`."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with _lock:
        _libraries.append(library := builder.link(_linker(), f"library{len(_libraries)}"))
    return {name: library[name] for name in exports}
