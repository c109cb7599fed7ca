"""Anthropic Messages."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from callboard.spec.model import Emit
from callboard_protocol.chat import ChatMessage, Finish, Reply, ToolCall

from .. import schemas
from ..faults import outage, reported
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
    turns,
)

DEFAULT_LIMIT = 16_384
SMALL_LIMITS = {"claude-3-5": 8192, "claude-3-haiku": 4096, "claude-3-opus": 4096}
BUDGETED_THINKING = re.compile(r"claude-3|claude-\w+-4(-[015]\b|-20|$)")
NO_JSON_OUTPUT = re.compile(r"claude-3|claude-\w+-4(-0\b|-20|$)")
BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192}
LEAST_BUDGET, MOST_BUDGET = 1024, 32_000
CACHE = {"type": "ephemeral"}
CHOICES = {"auto": "auto", "none": "none", "required": "any"}
FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}
USER, ASSISTANT = b"user", b"assistant"


class AnthropicWriter(Writer):
    headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    signs_prefix = True

    def path(self, stream: bool) -> str:
        return "/messages"

    def fields(self, head: Head, choice: str | None, stream: bool) -> Json:
        model = self.model
        most = model.max_output_tokens or next(
            (size for name, size in SMALL_LIMITS.items() if model.id.startswith(name)), DEFAULT_LIMIT
        )
        limit = min(head.limit or most, most)
        tools = [declaration(tool, "input_schema") for tool in head.tools]
        if tools and model.prompt_cache:
            tools[-1]["cache_control"] = CACHE
        chosen = choice and (
            {"type": CHOICES[choice]} if choice in CHOICES else {"type": "tool", "name": alias(choice)}
        )
        return {
            "model": model.id,
            "max_tokens": limit,
            "tools": tools or None,
            "tool_choice": chosen,
            "temperature": model.temperature,
            "top_p": model.top_p,
            "cache_control": CACHE if model.prompt_cache else None,
            "stream": stream or None,
            **self._thinking(limit),
        }

    def typed_fields(self, head: Head, schema: Schema) -> Json:
        genuine = self.official or "claude" in self.model.id
        if NO_JSON_OUTPUT.search(self.model.id) or (head.tools and not genuine):
            self.guide(head, schema)
            return {}
        schema = self.as_object(head, schema)
        fitted = schemas.fit(schema, schemas.ANTHROPIC)
        if fitted is None or not genuine:
            self.guide(head, schema)
        return {"output_config": {"format": {"type": "json_schema", "schema": fitted}}} if fitted else {}

    def user(self, text: str, files: Sequence[Attachment]) -> list[Json]:
        return _blocks(text, files) or _blocks(EMPTY, ())

    def assistant(self, message: ChatMessage, state: Any) -> list[Json]:
        text, reasoning, calls = Cutter(message.content), Cutter(message.reasoning), iter(message.calls)
        blocks: list[Json] = []
        for block in state or ():
            if block["type"] == "text":
                blocks += _blocks(text.take(block["text"]), ())
            elif block["type"] == "tool_use":
                if call := next(calls, None):
                    blocks.append(self._call(call))
            elif block["type"] == "thinking":
                thought = reasoning.take(block["thinking"])
                if block.get("signature") or not self.official:  # one that was cut off has no signature
                    blocks.append(block | {"thinking": thought})
            else:
                blocks.append(block)
        return blocks + _blocks(text.rest(), ()) + [self._call(call) for call in calls]

    def result(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> list[Json]:
        content = _blocks(text, files) if files else text
        block: Json = {
            "type": "tool_result",
            "tool_use_id": self.call_id(message.call_id),
            "content": content,
        }
        if message.is_error:
            block |= {"is_error": True, "content": content or EMPTY}
        return [block]

    def conversation(self, instructions: str, messages: Sequence[ChatMessage], pieces: list[bytes]) -> list[bytes]:
        system = b""
        if instructions.strip():
            # A breakpoint of its own lets other conversations share the tools and instructions.
            cache = {"cache_control": CACHE} if self.model.prompt_cache else {}
            system = b'"system":%b,' % encode([{"type": "text", "text": instructions, **cache}])
        roles = [ASSISTANT if message.role == "assistant" else USER for message in messages]
        return [system, b'"messages":[', *turns(roles, pieces, b'{"role":"%b","content":['), b"]}"]

    def _call(self, call: ToolCall) -> Json:
        arguments = arguments_object(call.arguments)
        return {"type": "tool_use", "id": self.call_id(call.id), "name": alias(call.name), "input": arguments}

    def _thinking(self, limit: int) -> Json:
        effort = self.model.reasoning_effort
        if effort is None:
            return {}
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        if not BUDGETED_THINKING.search(self.model.id):
            effort = "low" if effort == "minimal" else effort
            return {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        budget = max(min(BUDGETS.get(effort, MOST_BUDGET), limit * 3 // 4), LEAST_BUDGET)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}} if budget < limit else {}


def _blocks(text: str, files: Sequence[Attachment]) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
    for file in files:
        source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
        blocks.append({"type": "image" if file.is_image else "document", "source": source})
    return blocks


class AnthropicReader(Reader):
    def __init__(self, writer: Writer, head: Head, emit: Emit) -> None:
        super().__init__(writer, head, emit)
        self._blocks: list[Json] = []
        self._open: dict[Any, tuple[Json, list[str]]] = {}
        self._stop: Json = {}

    def whole(self, body: Any) -> None:
        if body.get("error"):
            raise reported(body["error"])
        self._blocks, self._stop, self.usage = body["content"], body, body.get("usage") or {}
        self._finished()
        for block in self._blocks:
            if block["type"] == "text":
                self.emit("token", block["text"])

    def event(self, data: Any) -> bool:
        kind = data.get("type")
        if kind == "content_block_delta":
            self._delta(data["delta"], data.get("index"))
        elif kind == "content_block_start":
            block = data["content_block"]
            self._close(data.get("index"))
            self._blocks.append(block)
            self._open[data.get("index")] = (block, [])
            self.emit("token", block.get("text") or "")
        elif kind == "message_start":
            self.usage = data["message"].get("usage") or {}
            self._blocks += data["message"].get("content") or ()
        elif kind == "message_delta":
            self._stop |= data.get("delta") or {}
            self.usage |= {key: value for key, value in (data.get("usage") or {}).items() if value is not None}
        elif kind == "message_stop":
            for index in list(self._open):
                self._close(index)
            if self._stop.get("stop_reason"):
                self._finished()
            return True
        elif kind == "error" or data.get("error"):
            raise reported(data.get("error") or data)
        return False

    def reply(self) -> Reply:
        texts, thoughts, calls, state, needed = [], [], [], [], False
        for block in self._blocks:
            kind = block["type"]
            if kind == "text":
                texts.append(self.tidy(block["text"]))
                state.append({"type": kind, "text": len(texts[-1])})
            elif kind == "tool_use":
                calls.append(self.call(block.get("id"), block.get("name"), block.get("input")))
                state.append({"type": kind})
            elif kind == "thinking":
                thoughts.append(self.tidy(block.get("thinking") or ""))
                state.append(block | {"thinking": len(thoughts[-1])})
                needed = True
            else:
                state.append(block)
                needed = True
        usage = self.usage
        cached, written = (
            count(usage.get("cache_read_input_tokens")),
            count(usage.get("cache_creation_input_tokens")),
        )
        thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
        read = count(usage.get("input_tokens")) + cached + written
        why = (self._stop.get("stop_details") or {}).get("explanation") if self.finish == "refusal" else None
        return self.build(
            "".join(texts),
            calls,
            (read, usage.get("output_tokens"), cached, written, thinking),
            reasoning="".join(thoughts),
            refusal=why or "",
            state=needed and state,
        )

    def _delta(self, delta: Json, index: Any) -> None:
        block, pieces = self._open[index]
        kind = delta.get("type")
        if kind == "text_delta":
            pieces.append(delta["text"])
            self.emit("token", delta["text"])
        elif kind == "thinking_delta":
            pieces.append(delta["thinking"])
            self.emit("reasoning", delta["thinking"])
        elif kind == "input_json_delta":
            pieces.append(delta["partial_json"])
        elif kind == "signature_delta":
            block["signature"] = (block.get("signature") or "") + delta["signature"]

    def _close(self, index: Any) -> None:
        block, pieces = self._open.pop(index, ({}, []))
        if text := "".join(pieces):
            kind = block["type"]
            if kind in ("text", "thinking"):
                block[kind] = (block.get(kind) or "") + text
            else:  # our own calls keep the raw text, which shows where they were cut off
                block["input"] = text if kind == "tool_use" else arguments_object(text)

    def _finished(self) -> None:
        reason = self._stop.get("stop_reason") or ""
        if reason == "schema_enforcement_failed":
            raise outage("the model could not keep to the schema")
        self.finish = FINISHES.get(reason, "stop")
