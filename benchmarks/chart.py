"""One SVG chart: a panel of bars for each row in which peers ran."""

from html import escape

from .report import conditions, quantity
from .results import Result, Run
from .workloads import FASTMCP, OURS, PYTHON, TYPESCRIPT

_BARS = {
    OURS: ("mcp_trio", "#1a7f64"),
    PYTHON: ("Python SDK", "#8c959f"),
    FASTMCP: ("FastMCP", "#8c959f"),
    TYPESCRIPT: ("TypeScript SDK", "#8c959f"),
}
_SHOWN = ("add", "echo", "serial", "start", "client")
_COLUMNS, _MARGIN = 2, 20
_PANEL_WIDTH, _PANEL_HEIGHT, _LABEL_WIDTH, _BAR_WIDTH, _LINE = 420, 128, 110, 224, 20


def _panel(result: Result, left: int, top: int) -> list[str]:
    values = {subject: value for subject in _BARS if (value := result.value(subject))}
    better = "higher" if result.metric == "rate" else "lower"
    parts = [
        f'<g transform="translate({left} {top})">',
        f'<text y="12"><tspan font-weight="600">{escape(f"{result.transport}: {result.title}")}'
        f'</tspan><tspan dx="6" fill="#59636e" font-size="11">{better} is better</tspan></text>',
    ]
    for line, (subject, value) in enumerate(values.items(), 1):
        name, colour = _BARS[subject]
        y, width = line * _LINE + 4, max(1, round(_BAR_WIDTH * value / max(values.values())))
        parts += [
            f'<text y="{y + 12}">{name}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{width}" height="15" fill="{colour}"/>',
            f'<text x="{_LABEL_WIDTH + width + 6}" y="{y + 12}">'
            f"{quantity(result.metric, value)}</text>",
        ]
    return [*parts, "</g>"]


def draw(run: Run) -> str:
    """The chart has a background of its own, so that it reads on a dark page too."""
    compared = [result for result in run.results if len(result.subjects) > 1]
    shown = [result for result in compared if result.workload in _SHOWN] or compared
    width = _COLUMNS * _PANEL_WIDTH + 2 * _MARGIN
    height = -(-len(shown) // _COLUMNS) * _PANEL_HEIGHT + 2 * _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">',
        "<title>mcp_trio beside other MCP libraries</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
    ]
    for number, result in enumerate(shown):
        row, column = divmod(number, _COLUMNS)
        parts += _panel(result, _MARGIN + column * _PANEL_WIDTH, _MARGIN + row * _PANEL_HEIGHT)
    footer = f'<text x="{_MARGIN}" y="{height - 14}" fill="#59636e" font-size="11">'
    return "\n".join([*parts, f"{footer}{escape(conditions(run))}</text>", "</svg>\n"])
