"""Tables of a run, for a terminal and for Markdown."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .results import Figures, Result, Run, Verdict
from .workloads import KIB, MIB, OURS, PEERS

_DETAILS = {"rate": "Rate", "p50": "p50", "p99": "p99", "cpu": "CPU/call", "memory": "Memory"}
_SATURATED = 0.9
_SATURATED_NOTE = (
    "* The load generator's core was over 90% busy, so the server may be faster still."
)


def _digits(value: float) -> str:
    """Three significant digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def quantity(metric: str, value: float) -> str:
    if metric == "rate":
        return f"{_digits(value)}/s"
    if metric.startswith("memory"):
        return f"{_digits(value / MIB)} MiB" if value >= MIB else f"{_digits(value / KIB)} KiB"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{_digits(value * scale)} {unit}"


def _is_saturated(figures: Figures) -> bool:
    return figures.median.get("generator_busy", 0) > _SATURATED


def _figure(result: Result, figures: Figures, metric: str) -> str:
    if figures.error and metric == result.metric:
        return "failed"
    if metric not in figures.median:
        return ""
    text = quantity(metric, figures.median[metric])
    if metric != result.metric:
        return text
    spread = "" if figures.spread is None else f" ±{figures.spread:.0%}"
    return text + "*" * _is_saturated(figures) + spread


def _describe(result: Result, verdict: Verdict) -> str:
    if verdict.kind == "limit":
        return f"at most {quantity(result.metric, verdict.target)}"
    if verdict.kind == "growth":
        return f"{verdict.value:.1f}x the cost at 10x (at most {verdict.target:g}x)"
    return f"{_digits(verdict.value)}x {verdict.against} (target {verdict.target:g}x)"


def _subjects(run: Run) -> list[str]:
    present = {subject for result in run.results for subject in result.subjects}
    return [subject for subject in (OURS, *PEERS) if subject in present]


def _detail_rows(result: Result) -> Iterator[list[str]]:
    for subject, figures in result.subjects.items():
        cells = [_figure(result, figures, metric) for metric in _DETAILS]
        if result.metric == "memory_each":
            cells[-1] = _figure(result, figures, result.metric)
        yield [subject, *cells]


def _notes(run: Run) -> list[str]:
    figures = [each for result in run.results for each in result.subjects.values()]
    return [_SATURATED_NOTE] if any(map(_is_saturated, figures)) else []


def conditions(run: Run) -> str:
    pinning = "pinned to one core" if run.pinned else "not pinned"
    return (
        f"Median of {run.repeats} × {run.seconds:g} s after {run.warm_up:g} s of warm-up, "  # noqa: RUF001
        f"{pinning}. {run.machine}."
    )


def show(run: Run) -> None:
    """Print every figure, then every verdict, then whatever failed."""
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 140
    details = Table("Workload", "Subject", box=box.HORIZONTALS)
    for heading in _DETAILS.values():
        details.add_column(heading, justify="right", no_wrap=True)
    verdicts = Table("Workload", "mcp_trio against its targets", "", box=box.SIMPLE_HEAD)
    for result in run.results:
        title = f"{result.transport}: {result.title}"
        for number, cells in enumerate(_detail_rows(result)):
            details.add_row("" if number else title, *cells, style="bold" * (cells[0] == OURS))
        details.add_section()
        for number, verdict in enumerate(result.verdicts):
            outcome = Text("met", "green") if verdict.met else Text("MISSED", "bold red")
            verdicts.add_row("" if number else title, _describe(result, verdict), outcome)
    console.print(details, conditions(run), *_notes(run), sep="\n")
    if met := [verdict.met for result in run.results for verdict in result.verdicts]:
        console.print(verdicts, f"{sum(met)} of {len(met)} targets met.")


def failures(run: Run) -> list[str]:
    return [
        f"{result.workload} on {result.transport}, {subject}: {figures.error}"
        for result in run.results
        for subject, figures in result.subjects.items()
        if figures.error
    ]


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines).replace("*", "\\*")


def markdown(run: Run) -> str:
    subjects = _subjects(run)
    summary, details = [], []
    for result in run.results:
        name = [result.title, result.transport]
        figures = [
            _figure(result, result.subjects.get(s, Figures()), result.metric) for s in subjects
        ]
        verdicts = [_describe(result, v) + ("" if v.met else ": MISSED") for v in result.verdicts]
        summary.append([*name, *figures, "<br>".join(verdicts)])
        details += [[*name, *cells] for cells in _detail_rows(result)]
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return "\n\n".join(
        [
            f"`{run.command}`, on {run.date}. {conditions(run)}\nVersions: {versions}.",
            _table(["Workload", "Transport", *subjects, "Targets"], summary),
            *(f"\\{note}" for note in _notes(run)),
            "<details><summary>Latency, CPU and memory</summary>",
            _table(["Workload", "Transport", "Subject", *_DETAILS.values()], details),
            "</details>",
        ]
    )
