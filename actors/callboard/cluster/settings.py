"""Which Temporal a fleet uses."""

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from callboard_protocol.errors import Invalid

from ..spec.checks import checked_name, require_positive


@dataclass(frozen=True)
class Temporal:
    """For `Runtime(temporal=)`, where a plain address means `Temporal(address)`.

    Args:
        address: `host:port`.
        task_queue: One for each store and app: any worker on it may be handed any of its runs.
        heartbeat_timeout: Seconds of silence after which a worker's runs go to another.
        tls: True, or a `temporalio.service.TLSConfig`. On by default with an `api_key`.
    """

    address: str
    _: KW_ONLY
    namespace: str = "default"
    task_queue: str = "callboard"
    heartbeat_timeout: float = 20
    api_key: str | None = field(default=None, repr=False)
    tls: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or not re.fullmatch(r"[^\s/@]+:\d+", self.address):
            raise Invalid("temporal must be an address such as '127.0.0.1:7233', or a callboard.cluster.Temporal")
        checked_name(self.namespace, "namespace")
        checked_name(self.task_queue, "task_queue")
        require_positive("Temporal", heartbeat_timeout=self.heartbeat_timeout)
