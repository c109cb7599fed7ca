"""The one run loop: decide, journal, act, wait.

Nothing that an effect does after `await STORED` can happen before the commit that it follows. The driver lives
only while something is in flight; then it releases the family, and a paused run is nothing but rows.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from callboard_protocol import decide
from callboard_protocol import events as ev
from callboard_protocol.base import trusted
from callboard_protocol.decide import Do, Record, move, next_for_run, next_for_step
from callboard_protocol.errors import CallboardError, Closed, StaleOwner, StoreError
from callboard_protocol.fold import begin, fold
from callboard_protocol.journal import decode_lines
from callboard_protocol.messages.budgets import Settle
from callboard_protocol.messages.executor import Drive, Parked, Progress
from callboard_protocol.messages.feed import Stalled
from callboard_protocol.messages.store import Mail, ReadFamily, ReadMail
from callboard_protocol.messages.tools import CloseRun, OpenRun
from callboard_protocol.state import CallState, StepState
from callboard_protocol.views import outcome

from ..kernel import Ask, Taskless
from . import calls, models, planning
from .effects import Alarm, Effect, Effects, Work, in_task
from .host import Host
from .live import Live

log = logging.getLogger("callboard")

MAX_STORE_BACKOFF = 2.0
_NO_CALL = ("review", "judge")
"""Effects that may still start while the runtime closes."""
_open_run, _close_run, _parked = trusted(OpenRun), trusted(CloseRun), trusted(Parked)


async def _sleep(live: Live, action: Do) -> None:
    await in_task(asyncio.sleep(action.at - live.ledger.now))


_EFFECTS: dict[str, Callable[[Live, Any], Work]] = {
    "plan": planning.plan,
    "review": planning.review,
    "judge": planning.judge,
    "model": models.ask_model,
    "call": calls.make_call,
    "sleep": _sleep,
}


class Driver(Taskless[Parked]):
    __slots__ = (
        "_abandoned",
        "_alarm",
        "_entered",
        "_has_session",
        "_held_back",
        "_host",
        "_loaded",
        "_opened",
        "_order",
        "_unread",
        "_waiting_turn",
        "live",
    )

    def __init__(self, host: Host, order: Drive) -> None:
        super().__init__(host.system.loop)
        self._host, self._order = host, order
        self._unread = order.unread
        self._alarm: Alarm | None = None
        self._loaded = self._waiting_turn = self._abandoned = False
        self._opened = self._entered = False
        """Whether the run's deps have been asked for, and whether they are there."""
        self._held_back = False
        """Whether there is work that this driver may not start, so that another must come."""

    def nudge(self) -> None:
        self._unread = True
        self.wake()

    def abandon(self) -> None:
        self._abandoned = True
        self.wake()

    def report(self, message: Progress) -> None:
        call = self.live.family.calls.get(message.call_id) if self._loaded else None
        if call is not None and call.status == "started":
            run = self.live.family.runs[call.run_id]
            self.live.ledger.tick()
            self.live.record(run, run.steps[call.step_id], ev.ToolProgress(call_id=call.id, progress=message.progress))
            self.wake()

    def ended(self, effect: Effect, error: CallboardError | None) -> None:
        self.live.stirred[effect.step or effect.run] = effect.run
        if error is not None:
            self._failed(effect, error)

    async def proceed(self) -> "Ask[bool] | None":
        """Until all that is in flight is waiting. It gives the commit to wait for, if there is one."""
        try:
            if not self._loaded:
                await self._take_over()
            elif isinstance(commit := self.awaited, Ask):
                await self._see_stored(commit)
                self.live.effects.committed()
            live, effects = self.live, self.live.effects
            while True:
                live.ledger.tick()
                effects.resume()
                if self._unread:
                    await self._read_mail()
                self._act()
                if not effects.running:
                    break
                if live.ledger.unstored:
                    return self._commit()
                effects.committed()
                if not effects.ready and not self._unread:
                    return None
            claimable = await self._release()
            await self._let_go()
            family, root = live.family, live.family.root
            self.reply(_parked(outcome=outcome(family, root) if root.end else None, claimable=claimable))
        except CallboardError as error:
            await self._let_go()
            self.fail(error)
        except (Exception, SystemExit) as error:  # each run is an actor of its own, whose crash reaches no other
            log.exception("The executor of run %s crashed", self._order.lease.run_id)
            await self._let_go()
            self.fail(CallboardError(f"the executor crashed with {type(error).__name__}"))
        return None

    def clean_up(self) -> asyncio.Future[None] | None:
        drivers, run_id = self._host.drivers, self._order.lease.run_id
        if drivers.get(run_id) is self:
            del drivers[run_id]
        if self._loaded:
            self._loaded = False
            self.live.effects.close()
            self._clear_alarm()
        if not self._opened:
            return None
        self._opened = False
        return self._host.system.ask("tools", _close_run(run=self.live.info(self.live.family.root)))

    async def _let_go(self) -> None:
        if (closing := self.clean_up()) is not None:
            with contextlib.suppress(CallboardError):
                await closing

    async def _take_over(self) -> None:
        host, lease = self._host, self._order.lease
        mail: tuple[Mail, ...] = ()
        if self._order.start is not None:
            family, self._has_session = begin(None, self._order.start, self._order.started_at), True
        else:
            stored = await host.ask("store", ReadFamily(run_id=lease.run_id))
            [family] = fold(decode_lines(stored.events))
            mail, self._has_session = stored.mail, stored.first
        if lease.crashed and family.root.start.budget is not None:
            await host.ask("store", Settle(root_id=lease.run_id))
        live = self.live = Live(host, lease, family, Effects(self))
        self._loaded = True
        if mail or family.root.seq > 1:
            live.record_all(decide.recover(family, lease.crashed))
            self._obey(mail)
        await self._begin()
        live.stir_all()

    def _act(self) -> None:
        live = self.live
        if self._abandoned:
            live.effects.cancel_all()
            live.record_all(decide.recover(live.family, crashed=False))
        if live.stirred or self._alarm:
            self._advance()
        if live.family.halt is not None or live.host.draining:
            live.effects.cancel_all(spare_begun=True)

    async def _begin(self) -> None:
        """Get whatever can run to `running`, unless it is not our place or not its turn."""
        live, root = self.live, self.live.family.root
        if self._order.clerk or live.host.draining or root.end or root.stopping or live.family.halt:
            return
        if not self._has_session:
            self._has_session = await live.load_session()
            self._waiting_turn = not self._has_session
            if self._waiting_turn:
                return
            live.ledger.tick()
        for status, following in (("paused", "queued"), ("queued", "running")):
            runs = live.family.runs.values()
            live.record_all([move(run, None, "run", following) for run in runs if run.status == status])
        if not self._entered and root not in live.effects.running:
            if live.lease.crashed and live.ledger.unstored:  # this attempt must count, even if user code kills us
                await self._see_stored(self._commit())
            live.effects.step(Effect(live.effects, root, Do("open", root), self._open()))

    async def _open(self) -> None:
        self._opened = True
        await self.live.host.ask("tools", _open_run(run=self.live.info(self.live.family.root)))
        self._entered = True
        self.live.stir_all()

    async def _read_mail(self) -> None:
        live = self.live
        self._unread = False
        with contextlib.suppress(StoreError):  # it is still there at the next nudge
            mail = await live.host.ask("store", ReadMail(run_id=live.lease.run_id))
            live.ledger.tick()
            live.effects.resume()
            self._obey(mail)
            await self._begin()

    def _obey(self, mail: tuple[Mail, ...]) -> None:
        live, handled = self.live, set(self.live.ledger.handled)
        unread = [letter for letter in mail if letter.id not in handled]
        live.ledger.handled += tuple(letter.id for letter in unread)
        for letter in unread:
            # A command that lost a race is dropped. Its sender learns that from the journal.
            with contextlib.suppress(CallboardError):
                run = live.family.runs[letter.run_id]
                live.record_all(decide.obey(live.family, run, letter.command, live.ledger.now))

    def _advance(self) -> None:
        live = self.live
        family, effects, now = live.family, live.effects, live.ledger.now
        if self._alarm and now >= self._alarm.at:
            self._clear_alarm()
            live.stir_all()
        while live.stirred:
            stirred, live.stirred = live.stirred, {}
            for subject, run in stirred.items():
                if type(subject) is StepState:
                    actions = next_for_step(family, run, subject, now)
                else:
                    actions = next_for_run(family, run, now)
                for one in actions:
                    if isinstance(one, Record):
                        live.record(one.run, one.step, one.fact)
                    elif one.what == "alarm":
                        self._set_alarm(one.at)
                    elif (target := one.call or one.step or run) not in effects.running and self._may_start(one):
                        effects.step(Effect(effects, target, one, _EFFECTS[one.what](live, one)))

    def _set_alarm(self, at: float) -> None:
        if self._alarm is None or at < self._alarm.at:
            self._clear_alarm()
            self._alarm = Alarm(self, at)

    def _clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    def _may_start(self, action: Do) -> bool:
        live = self.live
        if action.run.stopping or live.family.halt:
            return False
        if not self._entered or action.run.status != "running" or (live.host.draining and action.what not in _NO_CALL):
            self._held_back = True
            return False
        return True

    def _failed(self, effect: Effect, error: CallboardError) -> None:
        live, run, step, call = self.live, effect.run, effect.step, effect.subject
        if isinstance(error, Closed) and live.host.draining:
            return  # the call is left to whoever takes the run next
        if isinstance(call, CallState):
            if call.status == "proposed":
                failed = ev.ToolResult(call_id=call.id, status="error", code=error.code, output=f"Not run: {error}")
                live.record(run, step, failed)
        elif step is not None:
            if step.status == "running":
                live.record(run, step, ev.StepFailed(error=error.failure))
        elif run.end is None and run.stopping is None:
            planning = effect.what == "plan"
            live.record(
                run, None, ev.Setback(reason=error.failure, final=True) if planning else ev.Stop(reason=error.failure)
            )

    async def _release(self) -> bool:
        """Leave the family ended, paused, or due for whoever can do the work that is left."""
        live, root = self.live, self.live.family.root
        due = None
        while root.end is None:
            self._held_back = False
            self._clear_alarm()
            live.stir_all()
            self._advance()
            runnable = self._held_back or bool(live.effects.running) or root.status == "queued"
            if root.end is not None:
                break
            if live.family.halt is None and runnable and not self._waiting_turn:
                due = live.ledger.now
                if root.status == "paused":
                    live.record_all([move(root, None, "run", "queued")])
                break
            pauses = [] if self._waiting_turn and live.family.halt is None else decide.park(live.family)
            if not pauses:
                due = self._alarm.at if self._alarm else None
                break
            live.record_all(pauses)
        if root.start.budget is not None:
            live.host.system.tell("store", Settle(root_id=root.id))
        return await self._see_stored(self._commit(release=True, due=due))

    def _commit(self, release: bool = False, due: float | None = None) -> Ask[bool]:
        return self._host.system.ask("store", self.live.ledger.take(self.live.lease, release, due))

    async def _see_stored(self, commit: Ask[bool]) -> bool:
        """Keep trying for as long as we own the run: what is in this append may be a tool's only result."""
        system, append, delay = self._host.system, commit.message, 0.05
        while True:
            try:
                claimable = await commit
            except StaleOwner:
                raise
            except CallboardError as error:
                log.warning("Run %s cannot store its progress, and will try again: %s", append.run_id, error)
                if isinstance(error, StoreError):
                    system.broadcast(Stalled(run_id=append.run_id, failure=error.failure))
                if self._abandoned:
                    raise
                await asyncio.sleep(delay)
                commit, delay = system.ask("store", append), min(2 * delay, MAX_STORE_BACKOFF)
            else:
                system.tell("feed", append)
                return claimable
