"""Draws how the trainer stands against its goals, as SVG."""

import math
from dataclasses import dataclass
from html import escape

from benchmark.results import Ratio

LABELS, BARS, MARGIN, ROW = 520, 360, 60, 22
MET, SHORT = "#2a7ab0", "#d1762b"


@dataclass(frozen=True)
class Verdict:
    case: str
    ours: str
    other: str
    ratio: Ratio
    least: float

    def met(self) -> bool:
        return self.ratio.median >= self.least


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{colour}" stroke-width="{width}"/>'


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}">{escape(words)}</text>'


def svg(verdicts: list[Verdict]) -> str:
    """A row for each: a dot at the median, a line over the range and a tick at the goal, on a logarithmic axis."""
    values = [1.0, 2.0, *(value for each in verdicts for value in (each.ratio.low, each.ratio.high, each.least))]
    first, last = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))
    top, bottom = 2 * ROW, (len(verdicts) + 2) * ROW

    def x(ratio: float) -> float:
        return LABELS + BARS * (math.log2(ratio) - first) / (last - first)

    title = "Times as fast: median (dot; orange if short of the goal), range (line) and goal (tick)"
    shapes = [
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, ROW, "start", title),
    ]
    for ratio in (2.0**power for power in range(first, last + 1)):
        shapes.append(line(x(ratio), top, x(ratio), bottom, "#888" if ratio == 1 else "#ddd"))
        shapes.append(text(x(ratio), bottom + 12, "middle", f"{ratio:g}x"))
    for row, each in enumerate(verdicts):
        y, colour = top + (row + 0.5) * ROW, MET if each.met() else SHORT
        shapes += [
            text(LABELS - 12, y, "end", f"{each.case}: {each.ours} / {each.other}"),
            line(x(each.ratio.low), y, x(each.ratio.high), y, colour, 2),
            f'<circle cx="{x(each.ratio.median):.1f}" cy="{y}" r="5" fill="{colour}"/>',
            line(x(each.least), y - 8, x(each.least), y + 8, "black", 2),
            text(LABELS + BARS + MARGIN - 8, y, "end", f"{each.ratio.median:.2f}x"),
        ]
    size = f'viewBox="0 0 {LABELS + BARS + MARGIN} {bottom + 28}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
