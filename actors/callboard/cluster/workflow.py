"""All that Temporal knows of a run: its id, and that it needs a worker."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

ACTIVITY = "callboard.drive"


@workflow.defn(name="callboard.run", sandboxed=False)
class RunWorkflow:
    """Ends when the run ends or pauses. Whatever makes the run due again starts another."""

    def __init__(self) -> None:
        self._due = True

    @workflow.signal
    def due(self) -> None:
        self._due = True

    @workflow.run
    async def run(self, run_id: str, heartbeat_timeout: float) -> None:
        while self._due:
            self._due = False
            await workflow.execute_activity(
                ACTIVITY,
                run_id,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
                retry_policy=RetryPolicy(timedelta(seconds=0.2), maximum_interval=timedelta(seconds=10)),
            )
