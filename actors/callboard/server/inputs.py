"""What a request may say. Bodies and query strings are checked against these, and the OpenAPI document shows them."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, StringConstraints

from callboard_protocol.messages.store import OnBusy
from callboard_protocol.transitions import RunStatus

Name = Annotated[str, StringConstraints(min_length=1, max_length=256)]
# It must work as one segment of a URL's path, and leave room for its user's prefix.
NewId = Annotated[str, StringConstraints(max_length=200, pattern=r"^[^/\x00-\x1f]*[^/.\x00-\x1f][^/\x00-\x1f]*$")]
Seq = Annotated[int, Field(ge=0, lt=2**53)]
Tokens = Annotated[int, Field(gt=0, lt=2**53)]
Amount = Annotated[float, Field(gt=0, le=1e12)]


class Query(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Body(Query):
    model_config = ConfigDict(extra="forbid")


class Upload(Body):
    data: Base64Bytes
    media_type: str = Field("application/octet-stream", pattern=r"^[A-Za-z0-9.+-]{1,100}/[A-Za-z0-9.+-]{1,100}$")
    name: Name | None = None


class Start(Body):
    agent: Name
    input: Any = Field(description="Text or any JSON.")
    files: list[Upload] = Field([], max_length=100)
    run_id: NewId | None = Field(None, description="Makes the request repeatable.")
    session_id: NewId | None = None
    stream: bool = Field(False, description="Send the model's tokens to readers of the run's events.")
    wait: bool = Field(False, description="Answer once the run has ended or paused.")
    on_busy: OnBusy | None = None
    context: Any = Field(None, description="This field and those below it are for operators.")
    on_unknown: Literal["wait", "fail"] | None = None
    timeout: Amount | None = None
    max_tokens: Tokens | None = None
    max_cost: Amount | None = None
    budget: Name | None = None


# Tools trust `context`, and the others lift or spend limits.
OPERATOR_OPTIONS = ("context", "on_unknown", "timeout", "max_tokens", "max_cost", "budget")


class Approval(Body):
    call_id: str = Field(max_length=1000)


class Rejection(Approval):
    reason: str = Field("", description="The model reads this.")


class Resolution(Approval):
    result: Any
    failed: bool = False


class Resumption(Body):
    max_tokens: Tokens | None = None
    max_cost: Amount | None = None


class Waiting(Query):
    wait: bool = Field(False, description="Answer once the run has ended or paused.")


class Paging(Query):
    before: Name | None = Field(None, description="The `next` of the previous page.")
    limit: int = Field(50, ge=1, le=1000)


class RunFilter(Paging):
    agent: Name | None = None
    status: RunStatus | None = None
    session_id: Name | None = None
    user_id: Name | None = Field(None, description="Narrows what the caller may see, and never widens it.")
    parent_id: Name | None = Field(None, description="List this run's children. For operators.")
    since: float | None = Field(None, description="Seconds since the Unix epoch.")
    until: float | None = None


class Following(Query):
    after: Seq = Field(0, description="The last `seq` already seen. A `Last-Event-ID` header overrides it.")
    wait: bool = Field(True, description="If false, end after the events stored so far.")


class Moment(Query):
    at: Seq | None = Field(None, description="As of the event with this `seq`.")


class Event(Query):
    seq: Seq = Field(description="That of an `llm_request` event.")


class Period(Query):
    days: int = Field(30, ge=1, le=36_500)
