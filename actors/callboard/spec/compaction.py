"""Ways to make a conversation fit. A strategy is any function that takes a `Compaction` and changes it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from callboard_protocol import wording
from callboard_protocol.chat import ChatMessage
from callboard_protocol.codec import clean, dumps, loads
from callboard_protocol.tokens import message_tokens


class Compaction:
    """The part of a conversation that may be shortened: all but the task and the latest turn."""

    def __init__(self, messages: Sequence[ChatMessage], allowance: float, summary_tokens: int) -> None:
        self.messages = messages
        self.edits: dict[int, str] = {}
        self.dropped = 0
        self.summarise = False
        self._tokens = [message_tokens(message) for message in messages]
        self._summary_tokens = summary_tokens
        self.excess = sum(self._tokens) - allowance
        """Tokens still to lose. Later strategies are skipped once it is not above zero."""

    def results(self) -> Iterator[tuple[int, str]]:
        """The index and present text of each tool result that is still there."""
        for index in range(self.dropped, len(self.messages)):
            if self.messages[index].role == "tool":
                yield index, self.edits.get(index, self.messages[index].content)

    def replace(self, index: int, text: str) -> None:
        message = self.messages[index]
        self.edits[index] = text = clean(text)
        files = () if message.role == "tool" else message.files
        size = message_tokens(message.model_copy(update={"content": text, "files": files}))
        self.excess += size - self._tokens[index]
        self._tokens[index] = size

    def drop(self, count: int | None = None, summarise: bool = False) -> None:
        """Drop the oldest `count` messages, or as many as it takes. A call's results go with it."""
        if summarise and not self.summarise:
            self.summarise = True
            self.excess += self._summary_tokens
        while self.dropped < len(self.messages) and (
            (self.excess > 0 if count is None else self.dropped < count) or self.messages[self.dropped].role == "tool"
        ):
            self.excess -= self._tokens[self.dropped]
            self.dropped += 1


Strategy = Callable[[Compaction], None]


@dataclass(frozen=True)
class ShrinkResults:
    """Cut every old tool result to its first `keep` characters."""

    keep: int = 200

    def __call__(self, compaction: Compaction) -> None:
        for index, text in compaction.results():
            message = compaction.messages[index]
            if len(text) > self.keep + 150 or message.files:  # any shorter, and the mark eats the saving
                compaction.replace(index, wording.cut(text, self.keep, message.call_id))


@dataclass(frozen=True)
class KeepFields:
    """Reduce every old result that is a JSON object with any of these fields to just those."""

    fields: Sequence[str]

    def __call__(self, compaction: Compaction) -> None:
        for index, text in compaction.results():
            try:
                result = loads(text)
            except ValueError:
                continue
            kept = {key: result[key] for key in self.fields if key in result} if type(result) is dict else {}
            if kept and len(kept) < len(result):
                compaction.replace(index, dumps(kept))


@dataclass(frozen=True)
class KeepLast:
    """Drop all but about the last `messages` old messages."""

    messages: int

    def __call__(self, compaction: Compaction) -> None:
        compaction.drop(max(0, len(compaction.messages) - self.messages))


@dataclass(frozen=True)
class Summarise:
    """Have the model summarise as many of the oldest turns as it takes. If it cannot, they are dropped."""

    def __call__(self, compaction: Compaction) -> None:
        compaction.drop(summarise=True)
