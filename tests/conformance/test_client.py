"""The official suite's client scenarios, with `client.py` as the client."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SUITE = HERE.parent / "node/node_modules/.bin/conformance"
# These are in the set for 2025-11-25 too.
EARLIER_AUTH_SCENARIOS = [
    "auth/metadata-default",
    "auth/metadata-var1",
    "auth/metadata-var2",
    "auth/metadata-var3",
    "auth/basic-cimd",
    "auth/scope-from-www-authenticate",
    "auth/scope-from-scopes-supported",
    "auth/scope-omitted-when-undefined",
    "auth/scope-step-up",
    "auth/scope-retry-limit",
    "auth/token-endpoint-auth-basic",
    "auth/token-endpoint-auth-post",
    "auth/token-endpoint-auth-none",
    "auth/pre-registration",
    "auth/client-credentials-jwt",
    "auth/client-credentials-basic",
    "auth/enterprise-managed-authorization",
    "auth/dpop",
    "auth/dpop-nonce",
    "auth/wif-jwt-bearer",
]
SCENARIOS = [
    *EARLIER_AUTH_SCENARIOS,
    "auth/resource-mismatch",
    "auth/offline-access-scope",
    "auth/offline-access-not-supported",
    "auth/authorization-server-migration",
    "auth/iss-supported",
    "auth/iss-not-advertised",
    "auth/iss-supported-missing",
    "auth/iss-wrong-issuer",
    "auth/iss-unexpected",
    "auth/iss-normalized",
    "auth/metadata-issuer-mismatch",
    "tools_call",
    "request-metadata",
    "sep-2322-client-request-state",
    "http-standard-headers",
    "http-custom-headers",
    "http-invalid-tool-headers",
    "json-schema-ref-no-deref",
    "json-schema-2020-12-preservation",
]
EARLIER_SCENARIOS = [
    *EARLIER_AUTH_SCENARIOS,
    "initialize",
    "tools_call",
    "elicitation-sep1034-client-defaults",
    "sse-retry",
]
RUNS = {"2026-07-28": SCENARIOS, "2025-11-25": EARLIER_SCENARIOS}


@pytest.mark.parametrize(
    ("revision", "scenario"), [(revision, name) for revision in RUNS for name in RUNS[revision]]
)
def test_scenario(revision, scenario, tmp_path):
    command = shlex.join([sys.executable, "-m", "tests.conformance.client"])
    # Without --force, the suite skips the scenarios of extensions.
    options = ["--scenario", scenario, "--spec-version", revision, "--force", "-o", tmp_path]
    run = subprocess.run(
        [SUITE, "client", "--command", command, *options],
        capture_output=True,
        text=True,
        cwd=HERE.parents[1],
    )
    assert run.returncode == 0, run.stdout + run.stderr
    # The suite also exits with 0 when it skips a scenario.
    (report,) = tmp_path.rglob("checks.json")
    statuses = {check["status"] for check in json.loads(report.read_text())}
    assert "SUCCESS" in statuses
    assert not statuses & {"FAILURE", "WARNING"}, run.stdout + run.stderr
