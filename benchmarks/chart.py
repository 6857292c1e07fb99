"""Draws the JSON that benchmarks write as one SVG: each workload's speed against its faster peer.

python -m benchmarks.chart conv.json pool.json matmul.json --out=docs/speed.svg
"""

import html
import json
import math
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

from absl import app, flags

OUT = flags.DEFINE_string("out", "speed.svg", "The file to write.")

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 760, 170, 700, 64, 38
_INK, _FAINT, _WIN, _LOSS = "#24292f", "#d0d7de", "#0969da", "#cf222e"


def _text(x: float, y: float, content: str, anchor: str = "start", size: int = 13) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}">{html.escape(content)}</text>'


def draw(reports: Sequence[dict[str, Any]]) -> str:
    families: dict[str, dict[str, float]] = {}
    for row in (row for report in reports for row in report["rows"]):
        if ratios := [row["ratios"][peer] for peer in ("xla", "torch") if peer in row["ratios"]]:
            families.setdefault(row["family"], {})[row["name"]] = min(ratios)
    if not families:
        raise app.UsageError("these results hold no peer to compare with")
    powers = [math.log2(ratio) for family in families.values() for ratio in family.values()]
    low, high = math.floor(min(-1, *powers)), math.ceil(max(1, *powers))
    bottom = _TOP + _ROW * len(families)

    def across(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(ratio) - low) / (high - low)

    parts = [
        f'<rect width="{_WIDTH}" height="{bottom + 32}" fill="white"/>',
        _text(12, 24, "Speed against the faster of XLA and PyTorch", size=16),
        _text(12, 44, f"A dot is a workload, a bar the geometric mean. {reports[0]['machine']}", size=11),
    ]
    for power in range(low, high + 1):
        x = across(2**power)
        parts.append(f'<path d="M{x:.0f} {_TOP}V{bottom}" stroke="{_FAINT if power else _INK}"/>')
        parts.append(_text(x, bottom + 18, f"{2**power:g}x", "middle"))
    for i, (name, family) in enumerate(families.items()):
        y, mean = _TOP + _ROW * (i + 0.5), statistics.geometric_mean(family.values())
        parts += [_text(_LEFT - 14, y + 4, name, "end"), _text(_RIGHT + 14, y + 4, f"{mean:.2f}x")]
        for workload, ratio in family.items():
            colour = _WIN if ratio >= 1 else _LOSS
            dot = f'cx="{across(ratio):.1f}" cy="{y:.0f}" r="5" fill="{colour}" opacity=".55"'
            parts.append(f"<circle {dot}><title>{html.escape(workload)} {ratio:.2f}x</title></circle>")
        parts.append(f'<path d="M{across(mean):.1f} {y - 12:.0f}v24" stroke="{_INK}" stroke-width="3"/>')
    size = f'width="{_WIDTH}" height="{bottom + 32}" font-family="sans-serif" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main(argv: Sequence[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("name the files that the benchmarks wrote with --json")
    pathlib.Path(OUT.value).write_text(
        draw([json.loads(pathlib.Path(name).read_text()) for name in argv[1:]])
    )


if __name__ == "__main__":
    app.run(main)
