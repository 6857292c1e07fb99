"""`profile`: runs a step under JAX's profiler, and lists its kernels by the time that they took."""

import codecs
import collections
import functools
import pathlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from cubek_jax.tools import summary
from pallas_kernels import native
from pallas_kernels.native import ffi
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.support.compat import jits, lowerings

if TYPE_CHECKING:
    from cubek_jax.tools.peaks import Peak

_ROWS = 30  # With the totals and the heading, these fit a screen of 40 lines.
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = \(?(\w+\[[\d,]*\]).*? ([a-z-]+)\((.*)", re.MULTILINE)
_HOLDERS = "call", "conditional", "while"  # Their time is that of the instructions inside them.


class Timing(NamedTuple):
    """The calls in one step that have the same layer, op and first result.

    Attributes:
      op: a kernel's name as in `explain`, or "XLA" and the name of an instruction.
      seconds: their time on one device, or on one core if the devices outnumber those.
      flops, nbytes: what all the devices multiply and add, and read and write. They are 0 for XLA's.
    """

    layer: str
    op: str
    result: str
    calls: int = 0
    seconds: float = 0
    flops: int = 0
    nbytes: int = 0


class Profile(tuple[Timing, ...]):
    """A tuple of timings, the longest first, that prints as a table. A whole step takes `seconds`."""

    seconds: float
    peak: "Peak"

    def __repr__(self) -> str:
        return self.table(_ROWS)

    def table(self, rows: int | None = None) -> str:
        """So many rows, or all."""
        total, ours = sum(row.seconds for row in self), sum(row.seconds for row in self if row.nbytes)
        theirs = total - ours
        lines = [f"A step takes {1e3 * self.seconds:.2f} ms. This machine has {self.peak}."]
        lines += [f"Our kernels take {1e3 * ours:.2f} ms, and XLA's ops {1e3 * theirs:.2f} ms.", ""]
        labels = [("layer", "op", "result"), *(row[:3] for row in self[:rows])]
        amounts = [f"{'calls':>5} {'ms':>8} {'time':>4} {'FLOP/s':>6} {'bytes/s':>7}"]
        for row in self[:rows]:
            rates = row.flops / self.peak.flops, row.nbytes / self.peak.bandwidth
            arithmetic, memory = (f"{least / row.seconds:.0%}" if least else "-" for least in rates)
            spent = f"{1e3 * row.seconds:8.3f} {row.seconds / total:4.0%}"
            amounts.append(f"{row.calls:5} {spent} {arithmetic:>6} {memory:>7}")
        more = [f"`.table()` lists the other {len(self) - rows}."] if rows and len(self) > rows else []
        return "\n".join([*lines, *summary.aligned(labels, amounts), *more])


def profile(fn: Callable[..., object], *args: object, steps: int = 5, **kwargs: object) -> Profile:
    """Runs `fn(*args, **kwargs)` on the CPU, and lists its kernels and XLA's ops by their measured time.

    The result prints each kernel's rates as shares of this machine's peaks: of f32 arithmetic, and of reads
    from memory. So a kernel may pass 100% with narrower types, or on arrays that are in cache. Independent
    ops may run side by side, and then their times add up to more than the step's.

    Args:
      fn: what `ck.jit` or `jax.jit` returned, or else a function that `jax.jit` takes.
      *args: its arguments. If it donates any, it gets copies.
      steps: the calls that are measured, after one that compiles.
      **kwargs: more arguments.

    Example:
      >>> (timing,) = ck.profile(ck.matmul, jnp.ones((256, 256)), jnp.ones((256, 256)))
      >>> timing.op, timing.calls, timing.flops
      ('matmul', 1, 33554432)
    """
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"steps must be a positive int, not {steps!r}")
    jitted: Any = fn if jits.is_jitted(fn) else jax.jit(fn)
    lowered = jitted.lower(*args, **kwargs)
    donates = any(argument.donated for argument in jax.tree.leaves(lowered.args_info))

    def seconds() -> float:
        own, keywords = (
            jax.block_until_ready(jax.tree.map(_copied, (args, kwargs))) if donates else (args, kwargs)
        )
        start = time.perf_counter()
        jax.block_until_ready(jitted(*own, **keywords))
        return time.perf_counter() - start

    text, _ = lowered.compile().as_text(), seconds()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            whole = sum(seconds() for _ in range(steps)) / steps
        (trace,) = pathlib.Path(folder).rglob("*.xplane.pb")
        events = list(
            _events(jax.profiler.ProfileData.from_file(str(trace)), text.split(maxsplit=2)[1].rstrip(","))
        )
    result = Profile(sorted(_timings(events, _instructions(text), steps), key=lambda row: -row.seconds))
    result.seconds, result.peak = whole, _peak()
    return result


@functools.cache
def _peak() -> "Peak":
    from cubek_jax.tools import peaks  # It imports Pallas, which is slow.

    return peaks.peak()


def _copied(leaf: object) -> object:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


class _Event(NamedTuple):
    instruction: str
    device: int
    seconds: float


def _events(trace: jax.profiler.ProfileData, module: str) -> Iterator[_Event]:
    """The runs of one program's instructions. One that goes on in other threads has an event for its end."""
    events = [
        (event, dict(event.stats)) for plane in trace.planes for line in plane.lines for event in line.events
    ]
    ends = {
        stats["_c"]: event.start_ns
        for event, stats in events
        if event.name.startswith("end: ") and "_c" in stats
    }
    for event, stats in events:
        if stats.get("hlo_module") == module:
            end = max(ends.get(stats.get("_p"), 0), event.start_ns + event.duration_ns)
            yield _Event(stats["hlo_op"], stats["device_ordinal"], (end - event.start_ns) / 1e9)


def _instructions(text: str) -> dict[str, Timing]:
    """By name, each instruction of a compiled program, with the work of one call."""
    found = {}
    for name, result, opcode, rest in _INSTRUCTION.findall(text):
        layer = _layer(rest)
        if work := ffi.Work.within(rest):
            found[name] = Timing(layer, work.name, result, flops=work.flops, nbytes=work.nbytes)
        elif opcode not in _HOLDERS:
            found[name] = Timing(layer, f"XLA {name.partition('.')[0]}", result)
    return found


def _layer(instruction: str) -> str:
    """The model's scopes round an instruction. One that XLA made of several has those that they share."""
    quoted = re.search(r'op_name="((?:[^"\\]|\\.)*)"', instruction)
    path = codecs.escape_decode(quoted[1])[0].decode(errors="replace") if quoted else ""
    shared = path.partition("/(/")[0] if "/(/" in path else path.rpartition("/")[0]
    return lowerings.layer_in(shared)


def _timings(events: Sequence[_Event], instructions: Mapping[str, Timing], steps: int) -> Iterator[Timing]:
    devices, groups = len({event.device for event in events}), collections.defaultdict(list)
    for event in events:
        if one := instructions.get(event.instruction):
            groups[one[:3]].append(one._replace(seconds=event.seconds))
    for label, calls in groups.items():
        *_, seconds, flops, nbytes = zip(*calls, strict=True)
        yield Timing(
            *label,
            cdiv(len(calls), steps * devices),
            sum(seconds) / steps / min(devices, native.settings().target.device.cores),
            sum(flops) // steps,
            sum(nbytes) // steps,
        )
