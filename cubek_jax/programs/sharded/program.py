"""Cuts each marked part of a sharded program into `shard_map`s, between the equations left to XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from cubek_jax.primitives import fused
from cubek_jax.primitives.liberties import Liberties, may_round
from cubek_jax.programs import accelerate, forwarding, marking
from cubek_jax.programs.sharded import flattening, layouts, propagation, shards
from cubek_jax.programs.sharded.layouts import Inside, Layouts
from cubek_jax.programs.sharded.localizing import Device, Shard
from cubek_jax.programs.sharded.shards import Devices, Unfit
from cubek_jax.programs.sharded.stages import Stage, stages
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, partitioner, private, traces
from pallas_kernels.support.compat.partitioner import Boundary, Mesh
from pallas_kernels.support.jaxprs import Equation, Jaxpr


class Divided(NamedTuple):
    """A program, or None if it stays as it was; and the reason for each part of it that is not fused."""

    jaxpr: Jaxpr | None
    reasons: Sequence[str]


@traces.own_settings()
def divided(jaxpr: Jaxpr, boundary: Boundary) -> Divided:
    """The same program, whose marked parts each device runs on its own shards."""
    try:
        mesh = _mesh(jaxpr, boundary)
        with jaxprs.x64_for(jaxpr):
            flat, devices = flattening.flattened(jaxprs.pruned(jaxpr)), Devices(dict(mesh.shape))
            specs = propagation.specs(flat, boundary, devices) if mesh.size > 1 else {}
            program = _Program(mesh, Layouts(flat, specs, devices), [])
            return Divided(jaxprs.named_as(jaxpr, program.rewritten(flat)), program.reasons)
    except Unfit as reason:
        return Divided(None, [str(reason)])


def _mesh(jaxpr: Jaxpr, boundary: Boundary) -> Mesh:
    found = partitioner.meshes_in(jaxpr, boundary)
    if len({tuple(mesh.shape.items()) for mesh in found}) != 1:
        raise Unfit("the arrays do not lie on one mesh")
    if found[0].size > 1 and not partitioner.is_shardy():
        raise Unfit("Shardy, JAX's partitioner, is turned off")
    return found[0]


@private.weakref_lru_cache
@traces.own_settings()
def without_mesh(jaxpr: Jaxpr, liberties: Liberties) -> Jaxpr | None:
    """A marked program that is one device's already, with no mesh in its types. None if they say more."""
    with jaxprs.x64_for(jaxpr):
        flat = flattening.flattened(jaxpr, liberties)
        if any(equation.primitive.name == "shard_map" for equation in jaxprs.walk(flat)):
            return None
        device, body = Device(Layouts(flat, {}, Devices({})), may_round(jaxpr)), jaxprs.opened(flat)[0]
        try:
            inside = Inside(flat, *(list(map(device.layouts.spec, x)) for x in (body.invars, body.outvars)))
            with meshes.without_mesh():
                return device.traced(inside)
        except Unfit:
            return None


@dataclasses.dataclass(frozen=True)
class _Program:
    mesh: Mesh
    layouts: Layouts
    reasons: list[str]

    def rewritten(self, jaxpr: Jaxpr) -> Jaxpr:
        return forwarding.traced_like(jaxpr, functools.partial(self._outside, jaxpr))

    def _outside(self, jaxpr: Jaxpr, *arguments: jax.Array) -> list[jax.Array]:
        """Evaluates a jaxpr that is not marked. A mark inside a `shard_map` is one device's already."""
        body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)
        for equation in body.eqns:
            operands = [jaxprs.read(known, atom) for atom in equation.invars]
            if marking.is_worth_fusing(equation.params):
                with traces.in_place_of(equation):
                    results = self._marked(
                        equation.params["jaxpr"], fused.liberties_in(equation.params), operands
                    )
            elif equation.primitive.name == "shard_map":
                results = traces.rebind(equation, operands)
            else:
                results = traces.rebind(flattening.with_bodies(equation, self.rewritten), operands)
            known.update(zip(equation.outvars, results, strict=True))
        return [jaxprs.read(known, atom) for atom in body.outvars]

    def _marked(self, jaxpr: Jaxpr, liberties: Liberties, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)
        device, equations = Device(self.layouts, may_round(jaxpr)), layouts.needed(jaxpr)
        liberties = liberties if device.rounds else liberties.unrounded
        unfit = {id(equation) for equation in equations if not self._fits(equation)}
        for stage in stages(self.layouts, equations, unfit, body.outvars):
            if not stage.is_unfit:
                taken = [x for x in stage.taken if x not in body.constvars]
                run = self._on_devices(device, liberties, jaxpr, stage._replace(taken=taken))
                known.update(zip(stage.given, run(*(known[x] for x in taken)), strict=True))
                continue
            for equation in stage.equations:
                operands = traces.extend(body, known, equation.invars)
                results = accelerate.each_pass(traces.rebind, liberties)(equation, operands)
                known.update(zip(equation.outvars, results, strict=True))
        return traces.extend(body, known, body.outvars)

    def _on_devices(
        self, device: Device, liberties: Liberties, jaxpr: Jaxpr, stage: Stage
    ) -> Callable[..., list[jax.Array]]:
        taken, given = (list(map(self.layouts.spec, own)) for own in (stage.taken, stage.given))

        def on_device(*arrays: jax.Array) -> list[jax.Array]:
            arguments = dict(zip(stage.taken, map(Shard, arrays, taken), strict=True))
            return list(
                map(device.run(jaxpr, stage.equations, arguments, stage.given).read, stage.given, given)
            )

        in_specs, out_specs = (list(map(shards.partition_spec, specs)) for specs in (taken, given))
        function = fused.marked(on_device, liberties)
        return meshes.on_each_device(function, self.mesh, in_specs, out_specs, jaxprs.avals(stage.given))

    def _fits(self, equation: Equation) -> bool:
        try:
            self.layouts.check(equation)
        except Unfit as reason:
            is_holder = equation.primitive.name in flattening.HOLDERS
            self.reasons.append(
                f"a whole {equation.primitive.name}, since {reason}" if is_holder else str(reason)
            )
            return False
        return True
