"""Redis and nginx, each on a loopback port of its own with its files in a temporary folder."""

import os
import re
import shutil
import socket
import subprocess
import time

from tests.processes import ROOT
from tests.tls.authority import pem


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Program:
    def __init__(self, port, name, *arguments):
        path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
        assert path, f"These tests need {name}: apt-get install {name}"
        self.port = port
        self._argv = [path, *map(str, arguments)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        self.process = subprocess.Popen(self._argv, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            assert self.process.poll() is None, self._argv
            assert time.monotonic() < deadline, self._argv
            time.sleep(0.01)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Redis(Program):
    def __init__(self, folder, *options):
        port = free_port()
        settings = ("--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", "")
        super().__init__(port, "redis-server", *settings, *options)
        self.url = f"redis://127.0.0.1:{port}"

    def cli(self, *command):
        argv = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *command]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.rstrip("\n")


class Nginx(Program):
    """Runs the configuration that the deployment page shows."""

    def __init__(self, folder, upstream_ports):
        port = free_port()
        page = (ROOT / "docs/deployment.md").read_text()
        (shown,) = re.findall(r"```nginx\n(.*?)```", page, re.DOTALL)
        for theirs, ours in {
            "127.0.0.1:3001 ": f"127.0.0.1:{upstream_ports[0]} ",
            "127.0.0.1:3002 ": f"127.0.0.1:{upstream_ports[1]} ",
            "listen 443 ": f"listen 127.0.0.1:{port} ",
            "/etc/mcp/": f"{folder}/",
        }.items():
            assert theirs in shown
            shown = shown.replace(theirs, ours)
        self._log = folder / "access.log"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "tls.pem").write_bytes(pem())
        (folder / "nginx.conf").write_text(f"""
            user {folder.owner()} {folder.group()};  # some builds default to a group that is absent
            daemon off; master_process off; pid {folder}/nginx.pid;
            events {{ worker_connections 1000; }}
            http {{
                {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
                log_format routes '$http_mcp_method $upstream_addr';
                access_log {self._log} routes;
                {shown}
            }}
        """)
        files = ("-p", folder, "-c", folder / "nginx.conf", "-e", folder / "error.log")
        super().__init__(port, "nginx", *files)
        self.url = f"https://localhost:{port}/mcp"

    def upstreams_of(self, method):
        lines = [line.split() for line in self._log.read_text().splitlines()]
        return [line[-1] for line in lines if line[0] == method]
