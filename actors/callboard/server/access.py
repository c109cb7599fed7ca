"""Who is asking, and which runs and sessions exist for them.

What a caller may not see gets the same answer as what is not there. Ids that a user chooses are stored under a
prefix of that user's own, so that nobody can take another's id or learn that it is taken.
"""

import hmac
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

from starlette.requests import Request

from callboard_protocol.codec import digest
from callboard_protocol.errors import CallboardError, Invalid, NotFound
from callboard_protocol.events import RunStart

from ..observe.meter import start_of
from ..runtime import Runtime
from ..runtime.ids import Id, checked_id
from ..runtime.starting import StartOptions

Role = Literal["user", "approver", "operator"]

_ISSUED = re.compile(r"u_[0-9a-f]{32}_.*|(run|ses)_[0-9a-f]{27}")


class Forbidden(CallboardError):
    code = "forbidden"


@dataclass(frozen=True)
class Caller:
    """What `authenticate` knows of a request.

    Attributes:
        user_id: Owns the runs that this caller starts. Only an operator may have none.
        role: A "user" starts, follows and cancels their own runs. An "approver" also sees how every user's runs
            stand, and decides on their held calls. An "operator" sees and does everything.
        options: Keywords of `Runtime.start` for this caller's runs, such as `context`, `budget` or `max_cost`.
    """

    user_id: str | None
    role: Role = "user"
    options: StartOptions = field(default_factory=StartOptions)

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise Invalid(f"role must be one of {get_args(Role)}, not {self.role!r}")
        if self.user_id is not None or self.role != "operator":
            object.__setattr__(self, "user_id", checked_id(self.user_id, "user_id"))  # type: ignore[arg-type]

    def has(self, role: Role) -> bool:
        return self.role in (role, "operator") or role == "user"

    def require(self, role: Role, purpose: str) -> None:
        if not self.has(role):
            raise Forbidden(f"only an {role} may {purpose}")


Authenticate = Callable[[Request], Caller | Id | Awaitable[Caller | Id | None] | None]
Lookup = Callable[[Runtime, Caller, str], Awaitable[bool]]


def bearer(token: str) -> Authenticate:
    """An `authenticate` function for which whoever sends this bearer token is the operator."""
    if not re.fullmatch(r"[!-~]+", token):
        raise Invalid("a bearer token must be ASCII text without spaces, and not empty")
    operator = Caller(None, "operator")

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), token.encode())
        return operator if matches and scheme.lower() == "bearer" else None

    return authenticate


async def owns_run(runtime: Runtime, caller: Caller, run_id: str) -> bool:
    start = await _real_start(runtime, run_id)
    return start is not None and start.user_id == caller.user_id


async def oversees_run(runtime: Runtime, caller: Caller, run_id: str) -> bool:
    """For what an approver may do to any user's run."""
    if not caller.has("approver"):
        return await owns_run(runtime, caller, run_id)
    return await _real_start(runtime, run_id) is not None


async def pages_from(runtime: Runtime, caller: Caller, run_id: str) -> bool:
    """A page of runs may end at a rehearsal that it leaves out."""
    start = await _root_start(runtime, run_id)
    return start is not None and (caller.has("approver") or start.user_id == caller.user_id)


async def owns_session(runtime: Runtime, caller: Caller, session_id: str) -> bool:
    latest = await runtime.runs(session_id=session_id, user_id=caller.user_id, limit=1)
    return bool(latest) and await owns_run(runtime, caller, latest[0].root_id)


async def stored_id(runtime: Runtime, caller: Caller, name: str, visible: Lookup) -> str:
    """The id that a name has, or would have, in the store."""
    if caller.has("operator") or await visible(runtime, caller, name):
        return name
    if _ISSUED.fullmatch(name):  # we gave it out, so it is no name for something new
        raise missing(name, visible)
    return f"u_{digest(caller.user_id or '')}_{name}"


async def find(runtime: Runtime, caller: Caller, name: str, visible: Lookup) -> str:
    """The stored id of something that the caller may see. For an operator it need not exist."""
    try:
        found = await stored_id(runtime, caller, checked_id(name, "an id"), visible)
        if found == name or await visible(runtime, caller, found):
            return found
    except Invalid:  # nothing is stored under a malformed id
        pass
    raise missing(name, visible)


def missing(name: str, visible: Lookup) -> NotFound:
    return NotFound(f"there is no {'session' if visible is owns_session else 'run'} {name!r:.300}")


async def _real_start(runtime: Runtime, run_id: str) -> RunStart | None:
    """A fork or an eval bears a user's id, but it is an operator's experiment."""
    start = await _root_start(runtime, run_id)
    return None if start is None or start.rehearsal else start


async def _root_start(runtime: Runtime, run_id: str) -> RunStart | None:
    """A child run is a tool's inner working, so only an operator may know of it."""
    try:
        start = await start_of(runtime, run_id)
    except NotFound:
        return None
    return start if start.parent_id is None else None
