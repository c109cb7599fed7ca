"""Gemini's generateContent."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from callboard.spec.model import Emit
from callboard_protocol.chat import ChatMessage, Reply, ToolCall

from .. import schemas
from ..faults import Fault, outage, reported
from ..schemas import Schema
from .reader import Reader, count
from .writer import (
    EMPTY,
    Attachment,
    Cutter,
    Head,
    Json,
    Writer,
    alias,
    arguments_object,
    declaration,
    encode,
    merged,
    turns,
)

SIGNATURE = "thoughtSignature"
FOREIGN_SIGNATURE = "skip_thought_signature_validator"
BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}
MOST_BUDGET = 24_576
MODES = {"auto": "AUTO", "none": "NONE"}
SLIPS = ("MALFORMED_", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "OTHER", "FINISH_REASON_UNSPECIFIED")
"""Finish reasons that another attempt may avoid. Any other that we do not know is some filter's."""
# A turn of results may hold nothing else, so its role is told apart from the user's by a space.
ROLES = {"user": b"user", "tool": b"user ", "assistant": b"model"}


class GeminiWriter(Writer):
    files_in_results = False

    @property
    def _is_old(self) -> bool:
        return self.model.id.removeprefix("models/").startswith(("gemini-1", "gemini-2"))

    def path(self, stream: bool) -> str:
        name = self.model.id if "/" in self.model.id else f"models/{self.model.id}"
        return f"/{quote(name, safe='/@')}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def fields(self, head: Head, choice: str | None, stream: bool) -> Json:
        model = self.model
        config = {
            "maxOutputTokens": head.limit,
            "temperature": model.temperature,
            "topP": model.top_p,
            "thinkingConfig": self._thinking(),
        }
        calling: Json = {"mode": MODES.get(choice or "", "ANY")}
        if choice not in (None, "auto", "none", "required"):
            calling["allowedFunctionNames"] = [alias(choice)]
        declarations = [declaration(tool, "parametersJsonSchema") for tool in head.tools]
        return {
            "tools": [{"functionDeclarations": declarations}] if declarations else None,
            "toolConfig": {"functionCallingConfig": calling} if choice else None,
            "generationConfig": merged({}, config) or None,
        }

    def typed_fields(self, head: Head, schema: Schema) -> Json:
        fitted = schemas.fit(schema, schemas.GEMINI)
        if fitted is None or (head.tools and self._is_old):  # which refuse a schema beside tools
            self.guide(head, schema)
            return {}
        return {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": fitted}}

    def user(self, text: str, files: Sequence[Attachment]) -> list[Json]:
        parts: list[Json] = [{"text": text or EMPTY}] if text or not files else []
        return parts + [{"inlineData": {"mimeType": file.media_type, "data": file.base64}} for file in files]

    def assistant(self, message: ChatMessage, state: Any) -> list[Json]:
        text, reasoning, calls = Cutter(message.content), Cutter(message.reasoning), iter(message.calls)
        parts: list[Json] = []
        for part in state or ():
            if "functionCall" in part:
                if call := next(calls, None):
                    parts.append(part | self._call(call))
            elif "text" in part:
                said = (reasoning if part.get("thought") else text).take(part["text"])
                if SIGNATURE in part or (said and not part.get("thought")):
                    parts.append(part | {"text": said})
            else:
                parts.append(part)
        if said := text.rest():
            parts.append({"text": said})
        unsigned = [self._call(call) for call in calls]
        if unsigned and state is None and (message.model != self.model.name or message.opaque is not None):
            unsigned[0][SIGNATURE] = FOREIGN_SIGNATURE
        return parts + unsigned

    def result(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> list[Json]:
        response = {"error" if message.is_error else "output": text}
        return [{"functionResponse": {"id": message.call_id, "name": alias(message.name), "response": response}}]

    def conversation(self, instructions: str, messages: Sequence[ChatMessage], pieces: list[bytes]) -> list[bytes]:
        system = b'"systemInstruction":{"parts":[{"text":%b}]},' % encode(instructions) if instructions else b""
        roles = [ROLES[message.role] for message in messages]
        return [system, b'"contents":[', *turns(roles, pieces, b'{"role":"%b","parts":['), b"]}"]

    def _call(self, call: ToolCall) -> Json:
        return {
            "functionCall": {
                "id": call.id,
                "name": alias(call.name),
                "args": arguments_object(call.arguments),
            }
        }

    def _thinking(self) -> Json | None:
        effort = self.model.reasoning_effort
        if effort is None:
            return None
        if self._is_old:
            return {"thinkingBudget": BUDGETS.get(effort, MOST_BUDGET), "includeThoughts": effort != "none"}
        return {"thinkingLevel": "minimal" if effort == "none" else effort, "includeThoughts": True}


class GeminiReader(Reader):
    def __init__(self, writer: Writer, head: Head, emit: Emit) -> None:
        super().__init__(writer, head, emit)
        self._parts: list[Json] = []
        """A text part holds a list of pieces."""
        self._refusal = ""

    def whole(self, body: Any) -> None:
        for data in body if isinstance(body, list) else [body]:  # a stream without `alt=sse` is one array
            self.event(data)
        if self.finish is None and (isinstance(body, list) or not body.get("candidates")):
            raise outage("the response holds no finished reply")

    def event(self, data: Any) -> bool:
        if data.get("error"):
            raise reported(data["error"])
        self.usage = data.get("usageMetadata") or self.usage
        if (feedback := data.get("promptFeedback")) and feedback.get("blockReason"):
            self.finish = "refusal"
            self._refusal = feedback.get("blockReasonMessage") or feedback["blockReason"]
        for candidate in data.get("candidates") or ():
            if candidate.get("index"):  # only the first of several answers counts
                continue
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._take(part)
            if reason := candidate.get("finishReason"):
                self._finished(reason, candidate.get("finishMessage"))
        return False

    def reply(self) -> Reply:
        texts: list[str] = []
        thoughts: list[str] = []
        calls, state, needed = [], [], False
        for part in self._parts:
            needed = needed or SIGNATURE in part
            if "functionCall" in part:
                call = part["functionCall"]
                calls.append(self.call(call.get("id"), call.get("name"), call.get("args")))
                state.append(part | {"functionCall": True})
            elif "text" in part:
                said = self.tidy("".join(part["text"]))
                (thoughts if part.get("thought") else texts).append(said)
                state.append(part | {"text": len(said)})
            elif part:
                state.append(part)
                needed = True
        usage = self.usage
        thinking = count(usage.get("thoughtsTokenCount"))
        read = count(usage.get("promptTokenCount")) + count(usage.get("toolUsePromptTokenCount"))
        written = count(usage.get("candidatesTokenCount")) + thinking
        return self.build(
            "".join(texts),
            calls,
            (read, written, usage.get("cachedContentTokenCount"), 0, thinking),
            reasoning="".join(thoughts),
            refusal=self._refusal,
            state=needed and state,
        )

    def _take(self, part: Json) -> None:
        text = part.get("text")
        if text is None or "functionCall" in part:
            self._parts.append({key: value for key, value in part.items() if key != "text"})
            return
        thought = part.get("thought")
        self.emit("reasoning" if thought else "token", text)
        last = self._parts[-1] if self._parts else {}
        # A signature must stay on the very part that carried it.
        if "text" in last and last.get("thought") == thought and SIGNATURE not in last and SIGNATURE not in part:
            last["text"].append(text)
        else:
            self._parts.append(part | {"text": [text]})

    def _finished(self, reason: str, detail: str | None) -> None:
        text = f"{reason}: {detail}" if detail else reason
        if reason == "STOP":
            self.finish = self.finish or "stop"
        elif reason == "MAX_TOKENS":
            self.finish = "length"
        elif reason == "MISSING_THOUGHT_SIGNATURE":
            raise Fault("bad_request", text, stale=True)
        elif reason.startswith(SLIPS):
            raise outage(f"the reply ended with {text}")
        else:
            self.finish, self._refusal = "refusal", text
