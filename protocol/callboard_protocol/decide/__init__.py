"""From state to what happens next. Pure: time is an argument, and nothing here changes the state.

An action is either a `Record`, a fact to append and fold, or a `Do`, an effect for the executor to perform. A
`Do` is offered for as long as the state calls for it, so recovery needs no logic of its own beyond `recover`.
"""

from .actions import Action, Do, Record, move
from .commands import obey, retry
from .run import finish, next_for_run, park, recover, restart_steps
from .step import calls_left, next_for_step, unanswered

__all__ = [
    "Action",
    "Do",
    "Record",
    "calls_left",
    "finish",
    "move",
    "next_for_run",
    "next_for_step",
    "obey",
    "park",
    "recover",
    "restart_steps",
    "retry",
    "unanswered",
]
