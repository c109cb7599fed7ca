"""Defining tools."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

from callboard_protocol.chat import ToolSpec
from callboard_protocol.codec import clean, dumps, plain
from callboard_protocol.errors import Invalid
from callboard_protocol.wording import DEFAULT_SHOWN

from .checks import checked_name, require_positive, require_whole
from .signature import Signature
from .usercode import accepts, is_async

Rule = Callable[..., Any]
"""Takes the validated arguments as a dict and, if it has a second parameter, the `ToolContext`."""

ASYNC_CONCURRENCY = 10_000
THREADS_PER_TOOL = 64


class ToolOptions(TypedDict, total=False):
    idempotent: bool
    timeout: float
    approval: bool | Rule
    approval_timeout: float | None
    authorize: Rule | None
    check: Callable[[Any], Any] | None
    max_concurrency: int | None
    max_result_chars: int
    pin: Sequence[str]
    examples: Sequence[Mapping[str, Any]]


class Tool:
    """A tool from a JSON Schema. `handler` takes the arguments as a dict and, optionally, the `ToolContext`.

    Args:
        idempotent: Running a call twice is harmless, so it may be retried and rerun after a crash.
        timeout: Seconds that a call may run, counted from when it has its permit.
        approval: Whether a call waits for a person: always, or when this rule is true.
        approval_timeout: Seconds after which a call that is still waiting is refused.
        authorize: A rule that must be true for a call to run.
        check: A function of the result, whose verdict is kept beside it.
        max_concurrency: Calls at once in this runtime.
        max_result_chars: The model gets this much of a result. The journal keeps the whole.
        pin: Fields of the result to keep in front of the model for the rest of the session.
        examples: Arguments of typical calls, added to the description.
    """

    signature: Signature | None = None

    def __init__(
        self,
        *,
        name: str,
        description: str = "",
        parameters: Mapping[str, Any] | None = None,
        handler: Callable[..., Any],
        idempotent: bool | None = None,
        timeout: float = 60,
        approval: bool | Rule = False,
        approval_timeout: float | None = None,
        authorize: Rule | None = None,
        check: Callable[[Any], Any] | None = None,
        max_concurrency: int | None = None,
        max_result_chars: int = DEFAULT_SHOWN,
        pin: Sequence[str] = (),
        examples: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.name = checked_name(name, "a tool's name")
        self.description = clean(description)
        self.parameters: dict[str, Any] = {"type": "object", "properties": {}} | plain(parameters or {})
        if self.parameters["type"] != "object":
            raise Invalid(f"the parameters of tool {name!r} must be a JSON Schema of type 'object'")
        owner = f"tool {name!r}"
        require_positive(owner, timeout=timeout, approval_timeout=approval_timeout)
        require_whole(owner, optional=True, max_concurrency=max_concurrency, max_result_chars=max_result_chars)
        self.handler = handler
        self.is_async = is_async(handler)
        self.takes_context = accepts(handler, 2)
        self.declares_idempotency = idempotent is not None
        self.idempotent = idempotent = bool(idempotent)
        self.approval, self.approval_timeout = approval, approval_timeout
        self.authorize, self.check = authorize, check
        self.max_result_chars = max_result_chars
        self.pin = (pin,) if isinstance(pin, str) else tuple(pin)
        self.examples: list[dict[str, Any]] = plain(examples)
        usage = [f"Example arguments: {dumps(example)}" for example in self.examples]
        self.spec = ToolSpec(
            name=name,
            description="\n\n".join(filter(None, [self.description, *usage])),
            parameters=self.parameters,
            idempotent=idempotent,
            timeout=timeout,
            max_concurrency=max_concurrency or (ASYNC_CONCURRENCY if self.is_async else THREADS_PER_TOOL),
            max_result_chars=max_result_chars,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, outside any run."""
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


@overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str = ...,
    description: str = ...,
    **options: Unpack[ToolOptions],
) -> Tool: ...
@overload
def tool(
    *, name: str = ..., description: str = ..., **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str = "",
    description: str = "",
    **options: Unpack[ToolOptions],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a function, sync or async, from its type hints and docstring. See `Tool` for the options."""

    def decorate(function: Callable[..., Any]) -> Tool:
        if not callable(function):
            raise Invalid(f"{function!r} is not a tool; give a function, a Tool or an Agent")
        title = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        signature = Signature(function, title, _callers_names())
        made = Tool(
            name=title,
            description=description or signature.description,
            parameters=signature.schema,
            handler=function,
            **options,
        )
        made.signature, made.takes_context = signature, signature.context_parameter is not None
        return made

    return decorate if function is None else decorate(function)


def _callers_names() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_locals if frame else {}
