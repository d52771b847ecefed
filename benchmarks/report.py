"""Tables of a run, for a terminal and for Markdown."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from .results import Figures, Result, Run, Verdict
from .workloads import KIB, MIB, NODE_WARM_UP_FACTOR, OURS, PEERS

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
    node_seconds = run.warm_up * NODE_WARM_UP_FACTOR
    node = f" ({node_seconds:g} s or more for Node)" if "Node" in run.versions else ""
    return (
        f"Median of {run.repeats} samples of {run.seconds:g} s, "
        f"after {run.warm_up:g} s of warm-up{node}, "
        f"{pinning}. {run.machine}."
    )


def _line(cells: Iterable[str]) -> str:
    return "  {:14}{:>15} {:>11} {:>9} {:>11} {:>12}".format(*cells).rstrip()


def show(run: Run) -> None:
    """Print each row's figures and verdicts, then the targets that were missed."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    missed, targets = [], 0
    for result in run.results:
        if not any(figures.median for figures in result.subjects.values()):
            continue
        title = f"{result.transport}: {result.title}"
        console.print(title, style="bold")
        console.print(_line(["", *_DETAILS.values()]), style="dim")
        for cells in _detail_rows(result):
            console.print(_line(cells), style="cyan" if cells[0] == OURS else "")
        for verdict in result.verdicts:
            outcome = ("met     ", "green") if verdict.met else ("MISSED  ", "bold red")
            console.print(Text.assemble("  ", outcome, _describe(result, verdict)))
            if not verdict.met:
                missed.append(f"  {title}: {_describe(result, verdict)}")
        targets += len(result.verdicts)
        console.print()
    console.print(conditions(run), *_notes(run), sep="\n")
    if targets:
        tally = f"{targets - len(missed)} of {targets} targets met."
        console.print(f"{tally} Missed:" if missed else tally, *missed, sep="\n")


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


def markdown(run: Run, *, with_details: bool) -> str:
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
    folded = (
        "<details><summary>Latency, CPU and memory</summary>",
        _table(["Workload", "Transport", "Subject", *_DETAILS.values()], details),
        "</details>",
    )
    return "\n\n".join(
        [
            f"`{run.command}`, on {run.date}. {conditions(run)}\nVersions: {versions}.",
            _table(["Workload", "Transport", *subjects, "Targets"], summary),
            *(f"\\{note}" for note in _notes(run)),
            *(folded if with_details else ()),
        ]
    )
