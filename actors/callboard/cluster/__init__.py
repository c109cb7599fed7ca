"""A fleet: Temporal hands runs to workers and notices when one stops answering. The journal stays the only state."""

from collections.abc import Callable
from functools import partial

from ..spec.extras import require
from ..supervisor import Supervisor
from .settings import Temporal

__all__ = ["Temporal", "supervisor_for"]


def supervisor_for(temporal: Temporal | str) -> Callable[..., Supervisor]:
    settings = temporal if isinstance(temporal, Temporal) else Temporal(temporal)
    require("temporalio", "temporal")
    from .supervisor import FleetSupervisor

    return partial(FleetSupervisor, settings)
