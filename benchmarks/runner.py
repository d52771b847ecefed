"""Choosing rows, and sampling their subjects in turn."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from .load.calls import Failure
from .measures import MEASURES, Cell, Sampler
from .results import Figures, Result, Run, judge
from .subjects import Cores
from .workloads import OURS, TYPESCRIPT, Row, Workload

Plan = list[tuple[Row, list[str]]]
"""Each row, with the subjects that are to run it."""

_SMOKE_SIZE = 200


@dataclass
class Entry:
    """Something to sample, and where its figures go."""

    label: str
    set_up: Callable[[ExitStack], Sampler]
    figures: Figures
    warm_up_factor: int = 1


def make_plan(
    suite: Sequence[Workload],
    names: Collection[str],
    transports: Collection[str],
    peers: Collection[str],
    smoke: bool,
) -> Plan:
    """The chosen rows, and the figures from other rows that their targets refer to."""
    if smoke:
        suite = [_shrunk(workload, transports) for workload in suite]
    rows = [
        Row(w, transport, size) for w in suite for transport in w.transports for size in w.sizes
    ]
    wanted = set()
    for row in rows:
        if row.workload.name in names and row.transport in transports:
            wanted |= {(row.key, subject) for subject in (OURS, *peers)}
            wanted |= {
                (key, t.subject) for t, key in row.baselines() if t.subject in (OURS, *peers)
            }
    plan = [(row, [s for s in row.subjects() if (row.key, s) in wanted]) for row in rows]
    return [(row, subjects) for row, subjects in plan if subjects]


def _shrunk(workload: Workload, transports: Collection[str]) -> Workload:
    """One small size. What has several sizes needs no more than one transport either."""
    chosen = [transport for transport in workload.transports if transport in transports]
    only_one = len(workload.sizes) > 1 and workload.measure != "client"
    size = min(workload.sizes[0], _SMOKE_SIZE)
    return replace(workload, sizes=[size], transports=chosen[:1] if only_one else chosen)


def run_plan(plan: Plan, run: Run, cores: Cores, judged: bool) -> None:
    """Fill in `run.results`. Rows that are compared with each other run in one group."""

    def set_up(subject: str, row: Row, stack: ExitStack) -> Sampler:
        return MEASURES[row.workload.measure](Cell(subject, row, cores, stack))

    groups: dict[object, list[Entry]] = {}
    results = {}
    for row, subjects in plan:
        figures = {subject: Figures() for subject in subjects}
        results[row.key] = Result(*row.key, row.title, row.workload.metric, figures)
        name = next((key[0] for _, key in row.baselines()), row.workload.name)
        # Each set of listeners takes most of the descriptors that a process may have.
        alone = row.workload.measure == "listeners"
        for subject in subjects:
            label = f"{row.workload.name} on {row.transport}: {subject}"
            factor = row.workload.node_warm_up_factor if subject == TYPESCRIPT else 1
            entry = Entry(label, partial(set_up, subject, row), figures[subject], factor)
            groups.setdefault((row.key, subject) if alone else name, []).append(entry)
    run.results = list(results.values())
    sample_groups(groups.values(), run)
    if judged:
        for row, _ in plan:
            results[row.key].verdicts = list(judge(row, results))


def sample_groups(groups: Iterable[list[Entry]], run: Run) -> None:
    """Warm up each group's entries, then sample them in rotation. Ctrl-C keeps what there is."""
    groups = list(groups)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    console = Console(stderr=True)
    hidden = not console.is_terminal
    # No thread redraws the bar, since it would take time from the load generator.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=hidden
    ) as progress:
        bar = progress.add_task("", total=sum(map(len, groups)) * (run.repeats + 1))

        def step(label: str) -> None:
            progress.update(bar, advance=1, description=f"{label:42}", refresh=True)

        try:
            for number, group in enumerate(groups, 1):
                if hidden:
                    print(f"[{number}/{len(groups)}] {group[0].label}", file=sys.stderr)
                _sample_group(group, run, step)
        except KeyboardInterrupt:
            run.interrupted = True
    for result in run.results:
        for figures in result.subjects.values():
            figures.summarize(result.metric)


def _sample_group(group: list[Entry], run: Run, step: Callable[[str], None]) -> None:
    with ExitStack() as everything:
        turns = [(entry, everything.enter_context(ExitStack())) for entry in group]
        samplers: dict[int, Sampler] = {}
        for repeat in range(run.repeats + 1):
            for entry, stack in turns:
                step(entry.label)
                if entry.figures.error:
                    continue
                try:
                    with ExitStack() as on_failure:
                        on_failure.push(stack)
                        if repeat:
                            entry.figures.samples.append(samplers[id(entry)](run.seconds))
                        else:
                            samplers[id(entry)] = entry.set_up(stack)
                            if run.warm_up:
                                samplers[id(entry)](run.warm_up * entry.warm_up_factor)
                        on_failure.pop_all()
                except (Failure, OSError) as error:
                    entry.figures.error = "\n".join([str(error), *getattr(error, "__notes__", [])])
