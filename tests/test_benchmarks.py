"""The benchmarks count only right replies, and judge figures rightly. Nothing here is timed."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report, workloads
from benchmarks.load.calls import Failure
from benchmarks.load.connections import Address
from benchmarks.load.generator import Generator, Pattern
from benchmarks.programs import shared
from benchmarks.results import Figures, Result, Run, judge
from benchmarks.workloads import OURS, PYTHON, Row
from mcp_trio import Server
from mcp_trio.portal import serve_blocking

SCHEMES = ["http", "ws", "grpc"]


def load(scheme, tool, call):
    server = Server("loaded")
    server.add_tool(tool, name=call.params["name"])
    with serve_blocking(server, f"{scheme}://127.0.0.1:0") as serving:
        with Generator(Address(serving.urls[0]), Pattern(in_flight=3)) as generator:
            request = generator.prepare(call)
            return [len(generator.run(request, 0)) for _ in range(2)]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [1, 70_000, 3_000_000])
def test_messages_of_any_size_are_framed(scheme, size):
    assert load(scheme, shared.echo, workloads.echo(size)) == [3, 3]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wrong_reply_after_right_ones_fails_the_run(scheme):
    answers = iter([5, 5, 5, 5, 6, 5])

    async def add(a: int, b: int) -> int:
        return next(answers)

    with pytest.raises(Failure, match=r'Wrong reply.*"result":6'):
        load(scheme, add, workloads.add(0))


def test_missing_progress_fails_the_run():
    with pytest.raises(Failure, match="0 progress events came, not 2"):
        load("http", shared.add, replace(workloads.add(0), events=2))


def judged(name, samples_by_size):
    workload = next(each for each in workloads.WIDE if each.name == name)
    results = {}
    for size, samples in samples_by_size.items():
        row, metric = Row(workload, "http", size), workload.metric
        subjects = {who: Figures([{metric: each} for each in samples[who]]) for who in samples}
        for figures in subjects.values():
            figures.summarize(metric)
        results[row.key] = Result(*row.key, row.title, metric, subjects)
        results[row.key].verdicts = list(judge(row, results))
    return list(results.values())


def verdicts(result):
    return [(verdict.kind, verdict.value, verdict.met) for verdict in result.verdicts]


def test_a_higher_median_rate_is_better():
    small, large = judged(
        "prompt",
        {1000: {OURS: [1, 300, 310], PYTHON: [100]}, 10_000: {OURS: [15], PYTHON: [10]}},
    )
    assert verdicts(small) == [("ratio", 3, True)]
    assert verdicts(large) == [("ratio", 1.5, False), ("growth", 20, False)]


def test_a_lower_cost_is_better():
    small, large = judged(
        "client", {1000: {OURS: [2], PYTHON: [1]}, 10_000: {OURS: [4], PYTHON: [12]}}
    )
    assert verdicts(small) == [("ratio", 0.5, False)]
    assert verdicts(large) == [("ratio", 3, True), ("growth", 2, True)]


def test_reports_show_a_peer_that_wins():
    results = judged("prompt", {1000: {OURS: [1234], PYTHON: [2468]}})
    pace = {"seconds": 1, "warm_up": 1, "repeats": 1, "pinned": True}
    run = Run(
        suite="wide", command="", date="", machine="<a>", versions={}, results=results, **pace
    )
    assert "| 1,230/s | 2,470/s | 0.5x python-sdk (target 2x): MISSED |" in report.markdown(
        run, with_details=True
    )
    _, ours, theirs = ElementTree.fromstring(chart.draw(run)).findall(".//{*}rect")
    assert int(theirs.get("width")) == 2 * int(ours.get("width"))
