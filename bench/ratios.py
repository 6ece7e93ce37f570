"""Turns the rounds' timings into ratios, and shows them as a Markdown table and an SVG chart."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from html import escape

from engines import print_header, print_row

OURS = "shardlm"


@dataclass
class Row:
    """One piece of work. Each list has an entry for each round."""

    shape: str
    weights: str
    work: str
    unit: str = "tokens/s"
    by_engine: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    limit: str = ""
    shares_of_limit: list[float] = field(default_factory=list)

    def best_peer(self) -> str | None:
        medians = {
            engine: statistics.median(values)
            for engine, values in self.by_engine.items()
            if engine != OURS
        }
        best = min if self.unit == "s" else max
        return best(medians, key=medians.__getitem__, default=None)

    def _speed_up(self, ours: float, theirs: float) -> float:
        return theirs / ours if self.unit == "s" else ours / theirs

    def ratio(self) -> float:
        """How many times as fast as the best peer shardlm was, by their medians."""
        peer = self.best_peer()
        assert peer is not None
        return self._speed_up(*(statistics.median(self.by_engine[each]) for each in (OURS, peer)))

    def ratios(self) -> list[float]:
        """The same for each round."""
        peer = self.best_peer()
        if peer is None:
            return []
        pairs = zip(self.by_engine[OURS], self.by_engine[peer], strict=True)
        return [self._speed_up(*pair) for pair in pairs]

    def median_of(self, engine: str) -> str:
        median = statistics.median(self.by_engine[engine])
        return f"{median:.2f} s" if self.unit == "s" else f"{median:,.1f}"


def with_spread(middle: float, values: list[float], style: str) -> str:
    return f"{middle:{style}} ({min(values):{style}} to {max(values):{style}})"


def print_table(rows: list[Row]) -> None:
    versus = ("Best peer", "Which", "Ratio (least to most)")
    print_header("Shape", "Weights", "Work", OURS, *versus, "Of the limit")
    for row in rows:
        peer, shares = row.best_peer(), row.shares_of_limit
        cells = ["", "", ""]
        if peer:
            cells = [row.median_of(peer), peer, with_spread(row.ratio(), row.ratios(), ".2f")]
        share = f"{statistics.median(shares):.0%} of {row.limit}" if shares else ""
        print_row(row.shape, row.weights, row.work, row.median_of(OURS), *cells, share)


def draw_chart(rows: list[Row]) -> str:
    """A bar from 1 to each ratio, on a logarithmic scale, and a whisker for its spread."""
    rows = [row for row in rows if row.best_peer()]
    powers = [math.log2(ratio) for row in rows for ratio in row.ratios()]
    lowest, highest = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    left, width, top, pitch = 440, 400, 50, 20
    bottom = top + pitch * len(rows)

    def x_of(ratio: float) -> float:
        return round(left + width * (math.log2(ratio) - lowest) / (highest - lowest), 1)

    def text(x: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [text(left + width / 2, 18, "middle", "shardlm's speed over the best peer's")]
    for ratio in (2.0**power for power in range(lowest, highest + 1)):
        colour = "#333" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{x_of(ratio)} {top}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x_of(ratio), top - 8, "middle", f"{ratio:g}x"))
    for index, row in enumerate(rows):
        y, ratios = top + pitch * index + pitch // 2, row.ratios()
        median = row.ratio()
        colour = "#4c9ed9" if median >= 1 else "#e8923c"
        parts += [
            text(left - 10, y + 4, "end", f"{row.shape}, {row.weights}: {row.work}"),
            f'<path d="M{x_of(1)} {y}H{x_of(median)}" stroke="{colour}" stroke-width="12"/>',
            f'<path d="M{x_of(min(ratios))} {y}H{x_of(max(ratios))}" stroke="#333"/>',
            text(x_of(max(1, *ratios)) + 6, y + 4, "start", f"{median:.2f}"),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 50}" '
            f'height="{bottom + 10}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
