"""Running a measurement of any framework in a fresh process, and the model server in another."""

import asyncio
import contextlib
import gc
import importlib
import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from .workload import Oracle, Work

Figures = dict[str, float]
Runner = Callable[[str], Awaitable[str]]

LOOP = "uvloop" if importlib.util.find_spec("uvloop") else "asyncio"
PATIENCE = 900
TUNE_GC, GC_THRESHOLD = "CALLBOARD_BENCH_TUNE_GC", 50_000
"""With this variable set, every entrant collects garbage less often, as a busy host would choose to."""
_BOOT = (
    "import sys, time; began = time.perf_counter(); sys.path += sys.argv[2:];"
    "from benchmark.harness import child; child(sys.argv[1], began)"
)


class MeasurementFailed(Exception):
    """A run failed or gave a wrong answer, or its process died."""


@dataclass
class Setup:
    """What a measurement is given. It passes this on to its subject: a module with an `agent(setup)` function,
    whose async context manager gives a `Runner`.
    """

    subject: str = "benchmark.subject"
    work: Work = field(default_factory=Work)
    url: str | None = None
    """The model server. Without one, the model is `oracle`."""
    store: str | None = None
    """A SQLite file. Without one, nothing is stored."""
    at_once: int = 100
    stream: bool = False
    began: float = 0.0
    """When the process began to import."""
    oracle: Oracle = field(default_factory=Oracle)

    @contextlib.asynccontextmanager
    async def runs(self) -> AsyncIterator[Callable[..., Coroutine[Any, Any, None]]]:
        """Open the subject, and give a function that does one more run and checks its answer."""
        started = 0

        async def run(work: Work = self.work) -> None:
            nonlocal started
            number = started = started + 1
            if (answer := await runner(work.task(number))) != work.answer(number):
                raise MeasurementFailed(f"task {number} gave {answer!r:.200}, not {work.answer(number)!r}")

        async with importlib.import_module(self.subject).agent(self) as runner:
            yield run


@dataclass(frozen=True)
class Lab:
    """Where measurements run: an interpreter, a subject, a model server and a folder for stores."""

    url: str
    folder: Path
    subject: str = "benchmark.subject"
    python: str = sys.executable
    paths: Sequence[str] = ()
    env: Mapping[str, str] | None = None

    def measure(
        self,
        name: str,
        work: Work | None = None,
        *,
        http: bool = True,
        store: bool | Path = True,
        at_once: int = 100,
        stream: bool = False,
        **parameters: Any,
    ) -> Figures:
        """Call `name`, a function in `measures` or `module:function`. A `store` that is true is a new file."""
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            file = store if isinstance(store, Path) else Path(scratch, "runs.db")
            setup = {
                "subject": self.subject,
                "work": asdict(work or Work()),
                "url": self.url if http else None,
                "store": str(file) if store else None,
                "at_once": at_once,
                "stream": stream,
            }
            job = {"name": name, "setup": setup, "parameters": parameters}
            command = _command(job, self.python, self.paths)
            try:
                done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=PATIENCE)
            except subprocess.TimeoutExpired:
                raise MeasurementFailed(f"{name} did not finish in {PATIENCE} s") from None
        if done.returncode:
            raise MeasurementFailed(f"{name} failed with status {done.returncode}:\n{done.stderr[-4000:]}")
        figures: Figures = json.loads(done.stdout.splitlines()[-1])
        return figures


@contextlib.contextmanager
def open_lab(folder: Path | None = None, paths: Sequence[str] = ()) -> Iterator[Lab]:
    """Start the model server. Stores go in `folder`, so that is the disk that is measured."""
    # In a group of its own it is spared Ctrl-C, and ends when its input closes.
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        subprocess.Popen(_command(None), stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as server,
    ):
        assert server.stdout is not None
        yield Lab(f"http://127.0.0.1:{int(server.stdout.readline())}/v1", Path(scratch), paths=paths)


def child(order: str, began: float) -> None:
    job = json.loads(order)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 < most < 10_240 else 10_240, most))
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    if os.environ.get(TUNE_GC):
        gc.set_threshold(GC_THRESHOLD)
    run = importlib.import_module(LOOP).run
    if job is None:
        run(importlib.import_module("benchmark.server").serve())
        return
    module, _, name = job["name"].rpartition(":")
    measurement = getattr(importlib.import_module(module or "benchmark.measures"), name)
    setup = Setup(**job["setup"] | {"work": Work(**job["setup"]["work"])}, began=began)
    report(run(measurement(setup, **job["parameters"])))


def report(figures: Figures) -> NoReturn:
    """Hand the figures to the parent and end at once, with no clean-up, as a crash would."""
    print(f"\n{json.dumps(figures)}", flush=True)
    os._exit(0)


def _command(job: object, python: str = sys.executable, paths: Sequence[str] = ()) -> list[str]:
    return [python, "-P", "-c", _BOOT, json.dumps(job), str(Path(__file__).parents[1]), *paths]


def resident_mb(peak: bool = False) -> float:
    if sys.platform != "linux":  # elsewhere only the peak is on offer, in bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) * 1024 / 1e6


def percentiles(seconds: Sequence[float], name: str = "") -> Figures:
    ordered = sorted(seconds)
    return {f"{name}p{rank}_ms": ordered[len(ordered) * rank // 100] * 1000 for rank in (50, 99)}


async def keep_busy(run: Callable[[], Awaitable[object]], at_once: int, seconds: float) -> tuple[list[float], float]:
    """Start a run whenever one ends, until time is up. Gives each one's duration and the time that all took."""
    durations: list[float] = []
    began = time.perf_counter()

    async def client() -> None:
        started = time.perf_counter()
        while True:
            await run()
            now = time.perf_counter()
            durations.append(now - started)
            if (started := now) >= began + seconds:
                return

    await asyncio.gather(*(client() for _ in range(at_once)))
    return durations, time.perf_counter() - began
