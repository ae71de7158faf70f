"""The reference step's times as an SVG bar chart."""

from collections.abc import Sequence
from html import escape

from benchmarks.harness.figures import Figure
from benchmarks.harness.report import number

_WIDTH, _LABELS, _BARS = 820, 290, 425
_TOP, _ROW = 76, 30
_OURS, _PEER, _INK, _FAINT = "#1f6feb", "#aab2bd", "#1f2328", "#59636e"


def draw(figures: Sequence[Figure], caption: str) -> str:
    """One bar for each figure in milliseconds, fastest first, with a line over its spread."""
    bars = sorted(
        (figure.value, figure.spread or (figure.value, figure.value), figure.name)
        for figure in figures
        if figure.unit == "ms" and figure.value is not None
    )
    scale = _BARS / max(high for _, (_, high), _ in bars)
    height = _TOP + _ROW * len(bars) + 36
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        _text(20, 32, "Time per training step (lower is better)", 'font-size="18" font-weight="bold"'),
        _text(20, 54, caption, f'font-size="13" fill="{_FAINT}"'),
    ]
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
    legend = "Bars are medians; lines span the fastest to the slowest round."
    parts += [_text(20, height - 14, legend, f'font-size="12" fill="{_FAINT}"'), "</svg>"]
    return "\n".join(parts) + "\n"


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
