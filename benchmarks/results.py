"""A run's results, as they are saved, and the verdicts that follow from them."""

import statistics
from collections.abc import Iterator, Mapping

import msgspec

from .workloads import OURS, Metric, Row

Sample = dict[str, float]
"""By metric: calls a second, seconds or bytes. `generator_busy` is a share of one core."""

# Caches and noise make ten times the input cost somewhat more than ten times as much.
_GROWTH_ALLOWANCE = 1.25


class Figures(msgspec.Struct, omit_defaults=True):
    """One subject on one row."""

    samples: list[Sample] = []
    median: Sample = {}
    spread: float | None = None
    """Of the row's metric: half the range of the samples, as a share of their median."""
    error: str = ""

    def summarize(self, metric: Metric) -> None:
        if self.samples and not self.error:
            samples = self.samples
            self.median = {key: statistics.median(s[key] for s in samples) for key in samples[0]}
            values = [sample[metric] for sample in samples]
            if len(values) > 1 and self.median[metric]:
                self.spread = (max(values) - min(values)) / 2 / self.median[metric]


class Verdict(msgspec.Struct):
    kind: str
    """"ratio" is met at `target` or above; "limit" and "growth" at `target` or below."""
    against: str
    value: float
    target: float
    met: bool


class Result(msgspec.Struct):
    workload: str
    transport: str
    size: int
    title: str
    metric: Metric
    subjects: dict[str, Figures]
    verdicts: list[Verdict] = []

    def value(self, subject: str) -> float | None:
        figures = self.subjects.get(subject)
        return figures.median.get(self.metric) if figures else None

    def advantage(self, value: float, other: float) -> float:
        """How many times as good `value` is as `other`."""
        return value / other if self.metric == "rate" else other / value


class Run(msgspec.Struct, kw_only=True):
    format: int = 1
    suite: str
    command: str
    date: str
    machine: str
    versions: dict[str, str]
    seconds: float
    warm_up: float
    repeats: int
    pinned: bool
    interrupted: bool = False
    results: list[Result] = []


def judge(row: Row, results: Mapping[tuple[str, str, int], Result]) -> Iterator[Verdict]:
    """The verdict on each of a row's targets for which there are figures."""
    result, workload = results[row.key], row.workload
    if not (ours := result.value(OURS)):
        return
    for target, key in row.baselines():
        if key in results and (other := results[key].value(target.subject)):
            elsewhere = [part for part, own in zip(key, row.key, strict=True) if part != own]
            against = " ".join(map(str, [target.subject, *elsewhere]))
            ratio = result.advantage(ours, other)
            yield Verdict("ratio", against, ratio, target.factor, ratio >= target.factor)
    if workload.at_most:
        yield Verdict("limit", "", ours, workload.at_most, ours <= workload.at_most)
    smaller = results.get((workload.name, row.transport, row.size // 10))
    if smaller and smaller is not result and (before := smaller.value(OURS)):
        growth = result.advantage(before, ours)
        allowed = (1 if workload.constant else 10) * _GROWTH_ALLOWANCE
        yield Verdict("growth", "", growth, allowed, growth <= allowed)
