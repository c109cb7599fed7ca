"""The rows on which frameworks are compared: how each is measured, and which figures it gives."""

from collections.abc import Callable
from typing import NamedTuple

from .harness import Figures, Lab
from .workload import Work


class Scale(NamedTuple):
    work: Work = Work()
    seconds: float = 2.0
    """For each timed measurement."""
    crowd: int = 1000
    long_run: int = 200
    """Turns."""


def _growth(lab: Lab, scale: Scale) -> Figures:
    return lab.measure("growth", Work(scale.long_run, 1), short=scale.long_run // 10, long=scale.long_run)


def _burst(lab: Lab, scale: Scale, store: bool = True) -> Figures:
    work = Work(scale.work.turns, scale.work.width, scale.work.latency or 0.2)
    return lab.measure("throughput", work, store=store, at_once=scale.crowd, seconds=0)


def _waiting(lab: Lab, scale: Scale, store: bool = True) -> Figures:
    return lab.measure("waiting", http=False, store=store, at_once=scale.crowd * 3)


ROWS: dict[str, Callable[[Lab, Scale], Figures]] = {
    "durable": lambda lab, scale: lab.measure("throughput", scale.work, seconds=scale.seconds),
    "no-storage": lambda lab, scale: lab.measure("throughput", scale.work, store=False, seconds=scale.seconds),
    "cpu": lambda lab, scale: lab.measure("throughput", scale.work, http=False, store=False, seconds=scale.seconds / 2),
    "burst": _burst,
    "burst-no-storage": lambda lab, scale: _burst(lab, scale, store=False),
    "growth": _growth,
    "stored": lambda lab, scale: lab.measure("stored", Work(scale.long_run, 1)),
    "waiting": _waiting,
    "waiting-no-storage": lambda lab, scale: _waiting(lab, scale, store=False),
    "asks": lambda lab, scale: lab.measure("asks", at_once=10, seconds=scale.seconds / 4),
    "import": lambda lab, scale: lab.measure("start_up", store=False),
}
