"""Seeing what a change does to an agent before it ships: evals, replay, fork and the review of tool contracts."""

from .cases import Case
from .contracts import Contract, check_contracts
from .forking import Fork, fork
from .loading import load_cases
from .replaying import Difference, Replay, replay
from .report import Report
from .runner import assert_passes, evaluate
from .saving import save_case

__all__ = [
    "Case",
    "Contract",
    "Difference",
    "Fork",
    "Replay",
    "Report",
    "assert_passes",
    "check_contracts",
    "evaluate",
    "fork",
    "load_cases",
    "replay",
    "save_case",
]
