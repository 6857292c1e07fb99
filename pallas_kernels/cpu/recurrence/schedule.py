"""Orders a recurrence's body. Elementwise steps of one width, with nothing between them, share a sweep."""

import collections
import dataclasses
import functools
from typing import Literal, NamedTuple

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.recurrence import (
    Apply,
    Body,
    Carried,
    Join,
    Multiply,
    Part,
    Read,
    Reduce,
    sources_of,
)


class Place(NamedTuple):
    """Where a value lies: from feature `start` on, in the array of this kind and number.

    A "carry" is read from what the last turn left, and written for the next.
    """

    kind: Literal["operand", "carry", "values", "stacked"]
    number: int
    start: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}{self.number}"


class Sweep(NamedTuple):
    """Evaluates some steps of one width in order, and stores steps in their places."""

    width: int
    evaluated: tuple[int, ...]
    stores: tuple[tuple[int, Place], ...]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A body as actions in order: sweeps, and the numbers of products and of reductions.

    Attributes:
      places: for each step, where it is read, unless it stays in the registers of one sweep.
    """

    body: Body
    actions: tuple[Sweep | int, ...]
    places: tuple[Place | None, ...]

    def is_rounded(self, number: int) -> bool:
        """Whether a step may be a product that has several readers, which must all get the same bits."""
        body, step = self.body, self.body.steps[number]
        readers = [
            *body.carried,
            *body.stacked,
            *(source for each in body.steps for source in sources_of(each)),
        ]
        is_product = isinstance(step, Apply) and step.operation.may_contract and dtypes.is_float(step.dtype)
        return is_product and readers.count(number) > 1


@functools.lru_cache(maxsize=64)
def schedule_of(body: Body) -> Schedule:
    steps, levels = body.steps, list[int]()

    def ready(number: int) -> int:
        """The first level at which a step can be read from memory."""
        return levels[number] + (not isinstance(steps[number], Read | Carried | Part))

    def in_sweep(number: int, width: int) -> int:
        """The first level at which a sweep of this width can have it."""
        return (
            levels[number]
            if isinstance(steps[number], Apply) and steps[number].width == width
            else ready(number)
        )

    for step in steps:
        own = sources_of(step)
        if isinstance(step, Apply | Join):
            levels.append(
                max(
                    (in_sweep(x, step.width if isinstance(step, Apply) else steps[x].width) for x in own),
                    default=0,
                )
            )
        else:
            levels.append(max(map(ready, own), default=0))

    stored = {
        source
        for number, step in enumerate(steps)
        for source in sources_of(step)
        if not isinstance(step, Join)
        and not (
            isinstance(step, Apply) and (levels[source], steps[source].width) == (levels[number], step.width)
        )
    }
    places: list[Place | None] = []
    stores = [(step, Place("carry", i)) for i, step in enumerate(body.carried)]
    stores += [(step, Place("stacked", i)) for i, step in enumerate(body.stacked)]
    for number, step in enumerate(steps):
        place: Place | None = Place("values", number)
        match step:
            case Read():
                place = Place("operand", step.operand)
            case Carried():
                place = Place("carry", step.carry)
            case Part():
                whole = places[step.source]
                assert whole
                place = whole._replace(start=whole.start + step.start)
            case Join():
                starts = (sum(steps[x].width for x in step.sources[:i]) for i in range(len(step.sources)))
                stores += [
                    (x, Place("values", number, start)) for x, start in zip(step.sources, starts, strict=True)
                ]
            case Apply() if number in stored:
                stores.append((number, Place("values", number)))
            case Apply():
                place = None
        places.append(place)

    evaluated: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
    written = collections.defaultdict(list)
    for number, step in enumerate(steps):
        evaluated[levels[number], step.width] += [number] * isinstance(step, Apply)
    for number, place in stores:
        written[in_sweep(number, steps[number].width), steps[number].width].append((number, place))
    actions: list[tuple[int, Sweep | int]] = [
        (level, Sweep(width, tuple(evaluated[level, width]), tuple(own)))
        for (level, width), own in written.items()
    ]
    actions += [
        (levels[number], number) for number, step in enumerate(steps) if isinstance(step, Multiply | Reduce)
    ]
    return Schedule(
        body, tuple(action for _, action in sorted(actions, key=lambda pair: pair[0])), tuple(places)
    )
