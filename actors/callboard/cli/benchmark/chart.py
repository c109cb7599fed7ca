"""Bar charts as one SVG file, readable on a light or a dark page."""

from collections.abc import Mapping
from html import escape

WIDTH, LABELS, BARS, ROW = 720, 150, 480, 24


def bar_charts(panels: Mapping[str, Mapping[str, float]], highlight: str | None = None) -> str:
    """A panel for each title, with a bar for each label. Given `highlight`, the other bars are grey."""
    parts, top = [], 4
    for title, bars in panels.items():
        top += ROW + 8
        parts.append(f'<text x="16" y="{top}" font-weight="bold">{escape(title)}</text>')
        for label, value in bars.items():
            top += ROW
            length = max(1.0, BARS * value / (max(bars.values()) or 1))
            colour = "#2563eb" if highlight in (None, label) else "#9ca3af"
            parts += [
                f'<text x="{LABELS - 8}" y="{top}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{LABELS}" y="{top - 14}" width="{length:.1f}" height="18" rx="2" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{top}">{value:,.{0 if value >= 100 else 1}f}</text>',
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top + ROW}" role="img" '
        f'viewBox="0 0 {WIDTH} {top + ROW}" font-family="system-ui, sans-serif" font-size="14" fill="#111827">\n'
        f"<title>{escape('; '.join(panels))}</title>\n"
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
