"""The official suite's server scenarios, against `server.py`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import NODE_BIN, listening


def run_suite(revision, output, *fixture_options):
    """Every check's report, by scenario."""
    fixture = Path(__file__).with_name("server.py")
    with listening(sys.executable, fixture, "--port", 0, *fixture_options) as server:
        options = ["--url", server.url, "--requirements", revision, "--output-dir", output]
        run = subprocess.run(
            [NODE_BIN / "conformance", "server", *options], capture_output=True, text=True
        )
        assert "Traceback" not in server.read_log()
    reports = {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: json.loads(
            path.read_text()
        )
        for path in output.rglob("checks.json")
    }
    return run, reports


def complaints(reports):
    return {
        (scenario, check["id"]): check.get("errorMessage")
        for scenario, checks in reports.items()
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    }


@pytest.mark.parametrize("options", [[], ["--legacy"]], ids=["default", "legacy"])
def test_every_scenario_of_2026_07_28(options, tmp_path):
    run, reports = run_suite("2026-07-28", tmp_path, *options)
    assert complaints(reports) == {}
    assert len(reports) == 50
    assert run.returncode == 0, run.stdout


def test_every_required_scenario_of_2025_11_25(tmp_path):
    run, reports = run_suite("2025-11-25", tmp_path, "--legacy")
    del reports["server-sse-polling"]  # not required: it is about streams that can be resumed
    assert complaints(reports) == {}
    assert len(reports) == 32
    assert run.returncode == 0, run.stdout
