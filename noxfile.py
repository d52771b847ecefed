"""`nox` checks the code and runs the tests. The other sessions need other programs as well."""

import os
import re
import shutil

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
EVERYTHING = f".[{','.join(EXTRAS)}]"


def install(session, *groups, pins=()):
    session.install("-e", EVERYTHING, *nox.project.dependency_groups(PROJECT, *groups), *pins)


def floors(*extras):
    """Each dependency, pinned to the lowest version that we declare."""
    declared = PROJECT["project"]["dependencies"] + [line for extra in extras for line in extra]
    return {re.match(r"[\w-]+", line)[0]: line.replace(">=", "==") for line in declared}.values()


def require(session, *programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        session.error(f"This session needs {', '.join(missing)}. See CONTRIBUTING.md.")


def require_node(session):
    require(session, "node", "npm")
    version = session.run("node", "--version", external=True, silent=True).strip()
    if int(version.lstrip("v").partition(".")[0]) < 22:
        session.error(f"This session needs Node 22 or later, not {version}.")


def install_node_peers(session):
    require_node(session)
    options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
    session.run("npm", "install", "--prefix", "tests/node", *options, external=True, silent=True)


def pytest(session, *arguments, **options):
    session.run("pytest", "-q", *(session.posargs or arguments), **options)


@nox.session
def lint(session):
    """Run ruff on all code, and strict mypy on the source for three platforms."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    for platform in ("linux", "darwin", "win32"):
        session.run("mypy", "--platform", platform)


@nox.session
def tests(session):
    """Run the tests that need only Python. Choose another one with `--force-python`."""
    install(session, "test")
    pytest(session, "--numprocesses=2")


@nox.session
def lowest(session):
    """Run the tests on the lowest versions of the dependencies that we declare."""
    install(session, "test", pins=floors(*EXTRAS.values()))
    pytest(session, "--numprocesses=2")


@nox.session
def installed(session):
    """Use the product outside the checkout, from a wheel and from a git URL."""
    require(session, "git")
    session.install("build", "pip", "pytest", "pytest-timeout", "pytest-trio", "pytest-xdist")
    pytest(session, "--numprocesses=2", "tests/installed", env={"FLOORS": " ".join(floors())})


@nox.session
def conformance(session):
    """Run the official conformance suite, and read the specification's example messages."""
    install(session, "test")
    install_node_peers(session)
    examples = os.environ.get("MCP_SPEC_EXAMPLES", "../shared/spec/examples-2026-07-28")
    pytest(session, "--numprocesses=2", "tests/conformance", env={"MCP_SPEC_EXAMPLES": examples})


@nox.session
def interop(session):
    """Talk to other implementations, in both directions."""
    require(session, "curl", "h2load", "openssl", "tinyproxy")
    install(session, "test", "interop")
    install_node_peers(session)
    pytest(session, "--numprocesses=2", "tests/interop")


@nox.session
def cluster(session):
    """Run replicas on Redis, behind nginx."""
    require(session, "nginx", "redis-cli", "redis-server")
    install(session, "test")
    pytest(session, "tests/cluster")


@nox.session
def soak(session):
    """Put real processes through faults, and fuzz the parsers. `-- --short` is CI's form."""
    install(session, "test", "fuzz")
    session.run("python", "-m", "tests.soak", *session.posargs)
    brief = ["--runs=500", "--seed=1"] if "--short" in session.posargs else []
    session.run("python", "-m", "tests.fuzz", *brief)


@nox.session
def bench(session):
    """Measure every transport beside the official SDKs. `nox -s bench -- --help` has options."""
    require_node(session)
    install(session, "bench")
    session.run("python", "-m", "benchmarks", *session.posargs)
