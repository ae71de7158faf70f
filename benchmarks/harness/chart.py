"""The manual's charts, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.harness.figures import Figure
from benchmarks.harness.report import number

_WIDTH, _LABELS, _BARS = 820, 290, 425
_TOP, _ROW = 76, 30
_OURS, _PEER, _INK, _FAINT = "#1f6feb", "#aab2bd", "#1f2328", "#59636e"
_QUALITY_CAPTION = "MovieLens ml-latest-small, with room for an eighth, a quarter, half and all of the films"


def draw(figures: Sequence[Figure], caption: str) -> str:
    """One bar for each figure in milliseconds, fastest first, with a line over its spread."""
    bars = sorted(
        (figure.value, figure.spread or (figure.value, figure.value), figure.name)
        for figure in figures
        if figure.unit == "ms" and figure.value is not None
    )
    scale = _BARS / max(high for _, (_, high), _ in bars)
    height = _TOP + _ROW * len(bars) + 36
    parts = _heading(height, "Time per training step (lower is better)", caption)
    for index, (value, (low, high), name) in enumerate(bars):
        top = _TOP + _ROW * index
        ours = name.startswith("embedps")
        weight = f'font-weight="{"bold" if ours else "normal"}"'
        parts += [
            _text(_LABELS - 10, top + 15, name, f'text-anchor="end" {weight}'),
            f'<rect x="{_LABELS}" y="{top}" width="{value * scale:.1f}" height="20" rx="2" '
            f'fill="{_OURS if ours else _PEER}"/>',
            f'<path d="M{_LABELS + low * scale:.1f} {top + 10}h{(high - low) * scale:.1f}" stroke="{_INK}"/>',
            _text(_LABELS + high * scale + 8, top + 15, f"{number(value)} ms", weight),
        ]
    legend = "Bars are total time over the steps; lines span the fastest to the slowest round."
    parts += [_text(20, height - 14, legend, f'font-size="12" fill="{_FAINT}"'), "</svg>"]
    return "\n".join(parts) + "\n"


def _heading(height: int, title: str, caption: str) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        _text(20, 32, title, 'font-size="18" font-weight="bold"'),
        _text(20, 54, caption, f'font-size="13" fill="{_FAINT}"'),
    ]


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def draw_quality(figures: Sequence[Figure]) -> str:
    """A line for each name before a colon, through its figures' values by the megabytes in their notes."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for figure in figures:
        if figure.value is not None:
            size = float(figure.note.removesuffix(" MB"))
            lines.setdefault(figure.name.partition(":")[0], []).append((size, figure.value))
    sizes, errors = zip(*(point for points in lines.values() for point in points), strict=True)
    widest, best, worst = (
        math.ceil(2 * max(sizes)) / 2,
        math.floor(50 * min(errors)),
        math.ceil(50 * max(errors)),
    )

    def place(size: float, error: float) -> tuple[float, float]:
        return 70 + 720 * size / widest, 360 - 280 * (50 * error - best) / (worst - best)

    parts = _heading(420, "Held-out RMSE by the memory for films (lower is better)", _QUALITY_CAPTION)
    for error in (step / 50 for step in range(best, worst + 1)):
        x, y = place(0, error)
        parts += [
            f'<path d="M{x} {y:.1f}h720" stroke="#e3e6ea"/>',
            _text(x - 8, y + 5, f"{error:.2f}", 'text-anchor="end"'),
        ]
    for size in (step / 2 for step in range(int(2 * widest) + 1)):
        parts.append(_text(place(size, 0)[0], 384, f"{size:g} MB", 'text-anchor="middle"'))
    for index, (name, points) in enumerate(lines.items()):
        colour, dashes = _OURS if "lfu" in name else _FAINT, "none" if "float32" in name else "6 4"
        style = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}" fill="none"'
        places, top = [place(*point) for point in points], 100 + 22 * index
        parts.append(f'<path d="M{"L".join(f"{x:.1f} {y:.1f}" for x, y in places)}M620 {top}h36" {style}/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in places]
        parts.append(_text(664, top + 5, name, f'fill="{colour}"'))
    return "\n".join([*parts, "</svg>"]) + "\n"
