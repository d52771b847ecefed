"""Installing the libraries that are measured, and running their programs on a core of their own."""

import json
import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO

import psutil

from .load.calls import Failure
from .load.connections import PATIENCE_SECONDS, Address
from .load.wires import NUMBERED_HEADER
from .programs.shared import AUDIENCE, ISSUER, Job
from .workloads import FASTMCP, OURS, PYTHON, TYPESCRIPT, Row

HERE = Path(__file__).parent
_PEERS_BIN = HERE / ".venv" / "bin"
_PROGRAMS = {
    OURS: [sys.executable, "-m", "benchmarks.programs.ours"],
    PYTHON: [f"{_PEERS_BIN}/python", "-m", "benchmarks.programs.python_sdk"],
    FASTMCP: [f"{_PEERS_BIN}/python", "-m", "benchmarks.programs.fast_mcp"],
    # While it waits for its turn, Node would drop its compiled code and lose half its speed.
    TYPESCRIPT: ["node", "--no-memory-reducer", f"{HERE}/programs/typescript.mjs"],
}
COMMAND_LINES = {OURS: f"{Path(sys.executable).parent}/mcp-trio", FASTMCP: f"{_PEERS_BIN}/fastmcp"}
_GRACE_SECONDS = 5
_SETTINGS = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "NODE_ENV": "production",
    "PYTHONDONTWRITEBYTECODE": "",  # or every start would compile the library
}


def install(subjects: Iterable[str]) -> None:
    """Install the peers under benchmarks/, unless the listed versions are there."""
    if {PYTHON, FASTMCP} & {*subjects}:
        create = [sys.executable, "-m", "venv", "--clear", ".venv"]
        pip = [f"{_PEERS_BIN}/python", "-m", "pip", "install", "--disable-pip-version-check"]
        _install_once("requirements.txt", ".venv", create, [*pip, "-qqr", "requirements.txt"])
    if TYPESCRIPT in subjects:
        if not shutil.which("npm"):
            raise Failure("The TypeScript SDK needs Node and npm. Install them, or use --peer.")
        npm = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        _install_once("package.json", "node_modules", npm)


def _install_once(listing: str, folder: str, *commands: list[str]) -> None:
    wanted, installed = (HERE / listing).read_text(), HERE / folder / f".installed-{listing}"
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers of {listing} in {HERE / folder}", file=sys.stderr)
        for command in commands:
            if subprocess.run(command, cwd=HERE, stdout=sys.stderr).returncode:
                raise Failure(f"This failed: {shlex.join(command)}")
        installed.write_text(wanted)


def versions(subjects: Iterable[str]) -> dict[str, str]:
    found = {"Python": sys.version.split()[0]}
    if OURS in subjects:
        found |= {name: metadata.version(name) for name in ("mcp-trio", "trio", "msgspec")}
    if {PYTHON, FASTMCP} & {*subjects}:
        pins = (HERE / "requirements.txt").read_text().splitlines()
        found |= dict(pin.split("==") for pin in pins if "==" in pin)
    if TYPESCRIPT in subjects:
        found["Node"] = subprocess.check_output(["node", "--version"], text=True).strip("v\n")
        found |= json.loads((HERE / "package.json").read_text())["dependencies"]
    return found


class Cores:
    """One core for what is measured and one for its load, where the system can pin."""

    def __init__(self, pin: bool) -> None:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.pinned = pin and len(cores) > 1
        if self.pinned:
            # However hyperthreads are numbered, the first and the last are not siblings.
            self._load, self._subject = {cores[0]}, {cores[-1]}
            os.sched_setaffinity(0, self._load)

    @contextmanager
    def of_subject(self) -> Iterator[None]:
        """A process that starts in this block inherits the subject's core."""
        if self.pinned:
            os.sched_setaffinity(0, self._subject)
        try:
            yield
        finally:
            if self.pinned:
                os.sched_setaffinity(0, self._load)


class Process:
    """A child and its descendants, which are killed when `stack` closes."""

    def __init__(self, stack: ExitStack, command: Sequence[str], cwd: Path | None = HERE.parent):
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipe = subprocess.PIPE
        self.child = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=self._errors,
            cwd=cwd,
            env=os.environ | _SETTINGS,
        )
        stack.enter_context(self.child)
        stack.callback(self._kill)
        stack.push(self._explain)
        assert self.child.stdin
        assert self.child.stdout
        self.stdin: IO[bytes] = self.child.stdin
        self.stdout: IO[bytes] = self.child.stdout
        self.pipes = self.stdout.fileno(), self.stdin.fileno()

    def _tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.child.pid)
        return [root, *root.children(recursive=True)]

    def ask_to_exit(self) -> None:
        """End a stdio server's input, and give it time to clean up."""
        self.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(_GRACE_SECONDS)

    def _kill(self) -> None:
        if self.child.poll() is None:
            for process in self._tree():
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _explain(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._errors.seek(0)
        if error and (lines := self._errors.read().decode(errors="replace").splitlines()):
            error.add_note("\n".join(lines[-8:]))

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._tree())


def program(subject: str, row: Row, **job: object) -> list[str]:
    work = {"feature": row.workload.feature, "size": row.size, "variant": row.workload.variant}
    return [*_PROGRAMS[subject], json.dumps(work | job)]


def serve(stack: ExitStack, subject: str, row: Row) -> tuple[Process, Address]:
    """Start a row's server. One on a socket is listening when this returns."""
    variant = row.workload.variant
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    url = _free_url("https" if variant == "tls" else row.transport, folder)
    job: Job = {"serve": url}
    tls = _certify(job, folder) if variant == "tls" else None
    headers = _authorize(job) if variant == "jwt" else {}
    if variant == "numbered":
        headers[NUMBERED_HEADER] = "unnumbered"
    command = program(subject, row, **job)
    if variant == "bridge":
        behind = shlex.join(program(subject, row, serve="stdio"))
        command = [COMMAND_LINES[subject], "bridge", behind, "--listen", url]
    process = Process(stack, command)
    pipes = process.pipes if url == "stdio" else None
    address = Address(url, headers, tls, pipes, legacy=variant == "legacy")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not pipes:
        try:
            address.dial().close()
            break
        except (ConnectionRefusedError, FileNotFoundError):
            if process.child.poll() is not None or time.monotonic() > deadline:
                raise Failure("The server did not start") from None
            time.sleep(0.02)
    return process, address


def _free_url(scheme: str, folder: Path) -> str:
    if scheme in ("stdio", "unix"):
        return "stdio" if scheme == "stdio" else f"unix://{folder}/mcp.sock"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        path = "" if scheme.startswith("grpc") else "/mcp"
        return f"{scheme}://127.0.0.1:{probe.getsockname()[1]}{path}"


def _certify(job: Job, folder: Path) -> ssl.SSLContext:
    import trustme

    authority, context = trustme.CA(), ssl.create_default_context()
    job["certificate"] = path = f"{folder}/server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    authority.configure_trust(context)
    return context


def _authorize(job: Job) -> dict[str, str]:
    import jwt
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    job["public_key"] = pem.decode()
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "benchmark", "exp": int(time.time()) + 86_400}
    return {"authorization": f"Bearer {jwt.encode(claims, key, 'ES256')}"}
