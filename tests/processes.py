"""Servers in processes of their own."""

import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
NODE_BIN = ROOT / "tests/node/node_modules/.bin"


@contextmanager
def listening(*argv, **options):
    """Run a program until it says `listening on URL`, and give the process, with that `url`.

    Its `read_log()` is its stderr so far, and its `urls()` all the addresses in that.
    """
    with tempfile.NamedTemporaryFile() as log:
        with subprocess.Popen(list(map(str, argv)), stderr=log, **options) as process:
            try:
                process.read_log = lambda: Path(log.name).read_text()
                process.urls = lambda: re.findall(r"listening on (\S+)\n", process.read_log())
                deadline = time.monotonic() + 60
                while not process.urls():
                    assert process.poll() is None, process.read_log()
                    assert time.monotonic() < deadline, process.read_log()
                    time.sleep(0.02)
                process.url = process.urls()[0]
                yield process
            finally:
                process.kill()
