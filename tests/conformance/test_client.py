"""The official suite's client scenarios, with `client.py` as the client."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SUITE = HERE.parent / "node/node_modules/.bin/conformance"
SCENARIOS = [
    "tools_call",
    "request-metadata",
    "sep-2322-client-request-state",
    "http-standard-headers",
    "http-custom-headers",
    "http-invalid-tool-headers",
    "json-schema-ref-no-deref",
    "json-schema-2020-12-preservation",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, tmp_path):
    command = shlex.join([sys.executable, str(HERE / "client.py")])
    options = ["--scenario", scenario, "--spec-version", "2026-07-28", "--output-dir", tmp_path]
    run = subprocess.run(
        [SUITE, "client", "--command", command, *options], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    # The suite also exits with 0 when it skips a scenario.
    (report,) = tmp_path.rglob("checks.json")
    statuses = {check["status"] for check in json.loads(report.read_text())}
    assert "SUCCESS" in statuses
    assert not statuses & {"FAILURE", "WARNING"}, run.stdout + run.stderr
