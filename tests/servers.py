"""Throw-away PostgreSQL and Temporal servers on loopback, from the programs that scripts/servers.sh installs."""

import itertools
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.llm.llama import CACHE, free_port, require

BIN = CACHE / "servers" / "bin"
SCRIPT = Path(__file__).parent.parent / "scripts" / "servers.sh"


class Server:
    name = ""

    def __init__(self, *options):
        require((BIN / self.name).exists(), f"{self.name} is missing: run scripts/servers.sh install")
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._options = options

    def __enter__(self):
        # Not under pytest's folder, which PostgreSQL's user may be unable to enter.
        self._folder = Path(tempfile.mkdtemp(prefix=f"callboard-{self.name}-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        log = self._folder / "log"
        with log.open("a") as output:
            command = [SCRIPT, self.name, self._folder, str(self.port), *self._options]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        deadline = time.monotonic() + 90
        while subprocess.run(self.probe(), capture_output=True).returncode:
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            time.sleep(0.1)

    def stop(self):
        """As in a crash: nothing is written out first."""
        self.process.send_signal(self.crash)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


class Postgres(Server):
    name, crash = "postgres", signal.SIGQUIT
    _numbers = itertools.count()

    def probe(self):
        return [BIN / "pg_isready", "--host", "127.0.0.1", "--port", str(self.port), "--username", "callboard"]

    def url(self, database="postgres"):
        return f"postgresql://callboard@{self.address}/{database}"

    def sql(self, statement, url=None):
        command = [BIN / "psql", "--no-psqlrc", "-At", url or self.url(), "--command", statement]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} STRATEGY file_copy")
        return self.url(name)


class Temporal(Server):
    name, crash = "temporal", signal.SIGKILL

    def probe(self):
        return [BIN / "temporal", "operator", "namespace", "describe", "-n", "default", "--address", self.address]
