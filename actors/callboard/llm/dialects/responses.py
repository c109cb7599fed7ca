"""OpenAI Responses. Nothing is stored at the provider, so encrypted reasoning is sent back."""

from collections.abc import Sequence
from typing import Any

from callboard.spec.model import Emit
from callboard_protocol.chat import ChatMessage, Reply, ToolCall

from ..faults import outage, reported
from ..schemas import Schema
from .chat import OpenAIWriter
from .reader import Reader, count
from .writer import Attachment, Cutter, Head, Json, Writer, alias, arguments_text, declaration, encode

THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesWriter(OpenAIWriter):
    def path(self, stream: bool) -> str:
        return "/responses"

    def fields(self, head: Head, choice: str | None, stream: bool) -> Json:
        model = self.model
        named = choice not in (None, "auto", "none", "required")
        tools = [{"type": "function", **declaration(tool, "parameters"), "strict": False} for tool in head.tools]
        return {
            "model": model.id,
            "store": False,
            # The models that do not reason refuse to be asked for it.
            "include": None if model.id.startswith(("gpt-3", "gpt-4")) else ["reasoning.encrypted_content"],
            "tools": tools or None,
            "tool_choice": {"type": "function", "name": alias(choice)} if named else choice,
            "max_output_tokens": head.limit,
            "temperature": model.temperature,
            "top_p": model.top_p,
            "reasoning": {"effort": model.reasoning_effort} if model.reasoning_effort else None,
            "stream": stream or None,
        }

    def typed_fields(self, head: Head, schema: Schema) -> Json:
        enforced = self.json_schema(head, schema)
        if enforced is None:
            return {}
        fields: Json = {"text": {"format": {"type": "json_schema", **enforced}}}
        if not self.genuine:  # llama.cpp reads only the field of Chat Completions
            fields["response_format"] = {"type": "json_schema", "json_schema": enforced}
        return fields

    def user(self, text: str, files: Sequence[Attachment]) -> list[Json]:
        return [{"role": "user", "content": _content(text, files)}]

    def assistant(self, message: ChatMessage, state: Any) -> list[Json]:
        text, reasoning, calls = Cutter(message.content), Cutter(message.reasoning), iter(message.calls)
        items: list[Json] = []
        for item in state or ():
            if item["type"] == "message":
                if said := text.take(item["content"]):
                    items.append(item | _message(said))
            elif item["type"] == "function_call":
                if call := next(calls, None):
                    items.append(item | self._call(call))
            elif item["type"] == "reasoning":
                thoughts = {
                    field: [part | {"text": reasoning.take(part["text"])} for part in item[field]]
                    for field in ("summary", "content")
                    if field in item
                }
                if item.get("encrypted_content") or item.get("content"):  # or only the provider's store has it
                    items.append(item | thoughts)
            else:
                items.append(item)
        while items and items[-1]["type"] == "reasoning":  # it is refused without the item that it led to
            items.pop()
        if said := text.rest():
            items.append(_message(said))
        return items + [self._call(call) for call in calls]

    def result(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> list[Json]:
        call_id = self.call_id(message.call_id)
        return [{"type": "function_call_output", "call_id": call_id, "output": _content(text, files)}]

    def conversation(self, instructions: str, messages: Sequence[ChatMessage], pieces: list[bytes]) -> list[bytes]:
        system = b'"instructions":%b,' % encode(instructions) if instructions else b""
        return [system, b'"input":[', b",".join(filter(None, pieces)), b"]}"]

    def _call(self, call: ToolCall) -> Json:
        return {
            "type": "function_call",
            "call_id": self.call_id(call.id),
            "name": alias(call.name),
            "arguments": arguments_text(call.arguments),
        }


def _message(text: str) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content}


def _content(text: str, files: Sequence[Attachment]) -> str | list[Json]:
    if not files:
        return text
    parts: list[Json] = [{"type": "input_text", "text": text}] if text else []
    for file in files:
        if file.is_image:
            parts.append({"type": "input_image", "image_url": file.url, "detail": "auto"})
        else:
            parts.append({"type": "input_file", "filename": file.name, "file_data": file.url})
    return parts


class ResponsesReader(Reader):
    def __init__(self, writer: Writer, head: Head, emit: Emit) -> None:
        super().__init__(writer, head, emit)
        self._items: list[Json] = []

    def whole(self, body: Any) -> None:
        self._ended(body)
        for item in self._items:
            if item.get("type") == "message":
                self.emit("token", _joined(item, "output_text", "text"))

    def event(self, data: Any) -> bool:
        kind = data.get("type")
        if kind == "response.output_text.delta":
            self.emit("token", data["delta"])
        elif kind in THOUGHTS:
            self.emit("reasoning", data["delta"])
        elif kind == "response.output_item.done":
            self._items.append(data["item"])
        elif kind in ENDINGS:
            self._ended({"status": kind.removeprefix("response.")} | data["response"])
            return True
        elif kind == "error" or data.get("error"):
            raise reported(data.get("error") or data)
        return False

    def reply(self) -> Reply:
        texts: list[str] = []
        thoughts: list[str] = []
        calls, refusal, state, needed = [], "", [], False
        for item in self._items:
            kind = item.get("type")
            if kind == "message":
                texts.append(self.tidy(_joined(item, "output_text", "text")))
                refusal += _joined(item, "refusal", "refusal")
                state.append(_kept(item, "id", "status", "phase") | {"content": len(texts[-1])})
                needed = needed or "phase" in state[-1]
            elif kind == "function_call":
                calls.append(self.call(item.get("call_id"), item.get("name"), item.get("arguments")))
                state.append(_kept(item, "id"))
            elif kind:
                state.append(self._thought(item, thoughts) if kind == "reasoning" else item)
                needed = True
        if any(i["type"] == "reasoning" and not i.get("encrypted_content") for i in state):
            for item in state:  # an id would tie the item to reasoning that the provider cannot look up
                if item["type"] in ("message", "function_call"):
                    item.pop("id", None)
        cache = self.usage.get("input_tokens_details") or {}
        counts = (
            self.usage.get("input_tokens"),
            self.usage.get("output_tokens"),
            cache.get("cached_tokens"),
            cache.get("cache_write_tokens"),
            (self.usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
        )
        return self.build(
            "".join(texts),
            calls,
            counts,
            reasoning="".join(thoughts),
            refusal=refusal,
            state=needed and state,
        )

    def _thought(self, item: Json, thoughts: list[str]) -> Json:
        kept: Json = _kept(item, "id", "encrypted_content") | {"summary": []}
        for field in ("summary", "content"):
            for part in item.get(field) or ():
                thoughts.append(self.tidy(part.get("text") or ""))
                kept.setdefault(field, []).append(part | {"text": len(thoughts[-1])})
        return kept

    def _ended(self, response: Json) -> None:
        status = response.get("status") or "completed"
        if response.get("error"):
            raise reported(response["error"])
        if status not in ("completed", "incomplete"):
            raise outage(f"the response ended as {status!r}")
        output = response["output"] if not self._items else response.get("output") or []
        if len(output) > len(self._items):
            self._items = output
        self.usage = response.get("usage") or {}
        self.finish = "stop"
        read, written = count(self.usage.get("input_tokens")), count(self.usage.get("output_tokens"))
        if written == self.head.limit or read + written == self.writer.model.given_window:
            self.finish = "length"  # llama.cpp calls that completed
        if status == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            self.finish = "refusal" if reason == "content_filter" else "length"


def _joined(item: Json, kind: str, field: str) -> str:
    return "".join([part[field] for part in item.get("content") or () if part.get("type") == kind])


def _kept(item: Json, *fields: str) -> Json:
    return {field: item[field] for field in ("type", *fields) if item.get(field)}
