"""The command line."""

import datetime
import os
import platform
import re
import resource
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from . import chart, report, subjects
from .load.calls import Failure
from .results import Figures, Result, Run
from .runner import Entry, make_plan, run_plan, sample_groups
from .target import OwnServer
from .workloads import PEERS, SUITES, TRANSPORTS

_PAGE = subjects.HERE.parent / "docs" / "performance.md"
# Seconds a sample, seconds of warm-up, and samples.
_PACE = {"core": (1.0, 1.0, 5), "wide": (0.4, 0.2, 3), "target": (2.0, 2.0, 5)}
_SMOKE_PACE = (0.05, 0.0, 1)
_FILE = click.Path(dir_okay=False, path_type=Path)
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_WORKLOADS = "\n\n".join(
    f"Workloads of {name}: {', '.join(workload.name for workload in suite)}."
    for name, suite in SUITES.items()
)


@click.command(epilog=_WORKLOADS, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--suite", type=click.Choice(list(SUITES)), default="core", show_default=True)
@click.option("-w", "--workload", multiple=True, metavar="NAME", help="Only this. Repeatable.")
@click.option("-t", "--transport", multiple=True, type=click.Choice(TRANSPORTS), help="Likewise.")
@click.option("-p", "--peer", multiple=True, type=click.Choice([*PEERS, "none"]), help="Likewise.")
@click.option("--smoke", is_flag=True, help="Only check that everything runs and replies rightly.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Length of a sample.")
@click.option("--warm-up", type=click.FloatRange(0), help="Seconds of it. Node gets more.")
@click.option("--repeats", type=click.IntRange(1), help="Samples of each subject.")
@click.option("--json", "json_file", type=_FILE, help="Save every sample and verdict.")
@click.option("--chart", "chart_file", type=_FILE, help="Save an SVG chart.")
@click.option("--publish", type=_EXISTING_FILE, help="Put a saved run in docs/, and run nothing.")
@click.option("--target", help="Load your own server: a URL, a .py file or a quoted command.")
@click.option("--tool", metavar="NAME", help="The target's tool to call.")
@click.option("--in-flight", type=click.IntRange(1), default=32, help="Calls to it at once [32].")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="Send this to the target.")
@click.option("--ca", type=_EXISTING_FILE, help="Trust this PEM file for the target.")
@click.option("--legacy", is_flag=True, help="Open with `initialize`, as 2025 clients do.")
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
def main(**options: Any) -> None:
    """Measure mcp_trio beside the official SDKs and FastMCP, or measure a server of your own.

    \b
      python -m benchmarks
      python -m benchmarks -w add -t http -p python-sdk
      python -m benchmarks --target docs/examples/calc.py --tool add a=2 b=3

    The exit status is 1 if a measurement failed. A missed target is reported, but is no failure.
    """
    try:
        if options["publish"]:
            _publish(options["publish"])
            return
        for file in (options["json_file"], options["chart_file"]):
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
        _raise_descriptor_limit()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no child is left
        run = _run_suite(options) if options["target"] is None else _run_target(options)
        if any(f.samples for result in run.results for f in result.subjects.values()):
            report.show(run)
        if options["json_file"]:
            options["json_file"].write_bytes(msgspec.json.format(msgspec.json.encode(run)))
        if options["chart_file"]:
            options["chart_file"].write_text(chart.draw(run), "utf-8")
    except (Failure, OSError) as error:
        raise click.ClickException(str(error)) from None
    if failures := report.failures(run):
        raise click.ClickException("\n".join(failures))
    if run.interrupted:
        raise click.Abort


def _run_suite(options: dict[str, Any]) -> Run:
    if any(options[name] for name in ("tool", "arguments", "header", "ca", "legacy")):
        raise click.UsageError("A tool, its arguments, --header, --ca and --legacy need --target.")
    suite = SUITES[options["suite"]]
    names = [workload.name for workload in suite]
    if unknown := set(options["workload"]) - set(names):
        known = ", ".join(names)
        raise click.UsageError(f"{options['suite']} has no workload {min(unknown)!r}, but: {known}")
    plan = make_plan(
        suite,
        options["workload"] or names,
        options["transport"] or TRANSPORTS,
        options["peer"] or PEERS,
        options["smoke"],
    )
    if not plan:
        raise click.UsageError("None of those workloads runs on those transports.")
    chosen = {subject for _, row_subjects in plan for subject in row_subjects}
    subjects.install(chosen)
    cores = subjects.Cores(pin=not options["smoke"])
    run = _new_run(options["suite"], options, subjects.versions(chosen), cores.pinned)
    run_plan(plan, run, cores, judged=not options["smoke"])
    return run


def _run_target(options: dict[str, Any]) -> Run:
    if not (options["target"].strip() and options["tool"]):
        raise click.UsageError("--target needs a server, and --tool NAME.")
    if options["workload"] or options["transport"] or options["peer"]:
        raise click.UsageError("--workload, --transport and --peer do not apply to --target.")
    headers = {}
    for header in options["header"]:
        name, colon, value = header.partition(":")
        if not colon or not header.isprintable():
            raise click.UsageError(f"{header!r} is not of the form 'NAME: VALUE'.")
        headers[name.strip().lower()] = value.strip()
    cores = subjects.Cores(pin=True)
    names = ("target", "tool", "arguments", "ca", "legacy", "in_flight")
    server = OwnServer(headers=headers, cores=cores, **{name: options[name] for name in names})
    run = _new_run("target", options, {}, cores.pinned and server.transport == "stdio")
    run.command = "python -m benchmarks --target ..."  # the rest may hold a credential
    title, figures = f"{server.tool}, {server.in_flight} in flight", Figures()
    run.results = [Result(server.tool, server.transport, 0, title, "rate", {"target": figures})]
    sample_groups([[Entry(title, server.set_up, figures)]], run)
    return run


def _new_run(suite: str, options: dict[str, Any], versions: dict[str, str], pinned: bool) -> Run:
    seconds, warm_up, repeats = _SMOKE_PACE if options["smoke"] else _PACE[suite]
    return Run(
        suite=suite,
        command=shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        date=datetime.date.today().isoformat(),
        machine=_machine(),
        versions=versions,
        seconds=options["seconds"] or seconds,
        warm_up=warm_up if options["warm_up"] is None else options["warm_up"],
        repeats=options["repeats"] or repeats,
        pinned=pinned,
    )


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}"


def _raise_descriptor_limit() -> None:
    """Ten thousand listeners need as many descriptors, here and in the servers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 16_384 if hard == resource.RLIM_INFINITY else min(hard, 16_384)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _publish(file: Path) -> None:
    """Replace the suite's section of the page. The core suite also gives the chart."""
    try:
        run = msgspec.json.decode(file.read_bytes(), type=Run)
    except msgspec.DecodeError as error:
        raise Failure(f"{file} is not a run saved with --json: {error}") from None
    if (
        run.interrupted
        or report.failures(run)
        or not any(result.verdicts for result in run.results)
    ):
        raise Failure(f"{file} is not fit to publish: it was cut short, or has no verdicts.")
    begin, end = f"<!-- begin {run.suite} -->\n", f"<!-- end {run.suite} -->\n"
    before, _, rest = _PAGE.read_text("utf-8").partition(begin)
    if end not in rest:
        raise Failure(f"{_PAGE} has no section between {begin.strip()} and {end.strip()}.")
    section = report.markdown(run, with_details=run.suite == "core")
    if run.suite == "core":
        _PAGE.with_suffix(".svg").write_text(chart.draw(run), "utf-8")
        section = f"![mcp_trio beside other MCP libraries](performance.svg)\n\n{section}"
    _PAGE.write_text(f"{before}{begin}\n{section}\n\n{end}{rest.partition(end)[2]}", "utf-8")
    print(f"Updated {_PAGE}", file=sys.stderr)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
