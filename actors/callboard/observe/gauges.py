"""How busy one runtime is at this moment."""

from callboard_protocol.base import Frozen

from ..runtime import Runtime


class Mailbox(Frozen):
    actor: str
    waiting: int
    in_hand: int


class Pool(Frozen):
    name: str
    size: int
    in_use: int
    waiting: int


class Gauges(Frozen):
    active_runs: int
    queued_runs: int
    mailboxes: list[Mailbox]
    permits: list[Pool]


def gauges(runtime: Runtime) -> Gauges:
    system, supervisor = runtime.engine.system, runtime.engine.supervisor
    return Gauges(
        active_runs=supervisor.active,
        queued_runs=len(supervisor.queue),
        mailboxes=[
            Mailbox(actor=role, waiting=len(cell.mailbox), in_hand=len(cell.in_hand))
            for role, cell in system.cells.items()
        ],
        permits=[
            Pool(name=name, size=pool.size, in_use=pool.size - pool.free, waiting=len(pool.waiting))
            for name, pool in system.pools.items()
        ],
    )
