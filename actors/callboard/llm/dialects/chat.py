"""OpenAI Chat Completions, and the servers that imitate it."""

import re
from collections.abc import Sequence
from typing import Any

from callboard.spec.model import Emit, Model
from callboard_protocol.chat import ChatMessage, Finish, Reply

from .. import schemas
from ..endpoint import Endpoint
from ..faults import outage, reported
from ..schemas import Schema
from .fragments import Assembler
from .reader import Reader, count
from .writer import Attachment, Head, Json, Writer, alias, arguments_text, declaration, encode

OPENAI_MODEL = re.compile(r"gpt-(?!oss)|o\d|chatgpt|ft:")
FINISHES: dict[str, Finish] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
    "sensitive": "refusal",
}
FAILURES = ("error", "abort", "network_error", "insufficient_system_resource")
BRIDGE = b'{"role":"assistant","content":"Noted."},'


class OpenAIWriter(Writer):
    """What OpenAI's two protocols share."""

    def __init__(self, model: Model, endpoint: Endpoint) -> None:
        super().__init__(model, endpoint)
        vendor = self.provider.catalogue
        self.genuine = vendor == "azure" or (vendor == "openai" and (self.official or OPENAI_MODEL.match(model.id)))
        """Whether OpenAI's own service answers, even if through a gateway."""

    def json_schema(self, head: Head, schema: Schema) -> Json | None:
        """The schema to enforce, or None if it can only be asked for in words."""
        if not self.genuine and head.tools:  # a compatible server would make the very first reply fit it
            self.guide(head, schema)
            return None
        schema = self.as_object(head, schema)
        if not self.genuine:  # it constrains sampling, but does not show the model the schema
            self.guide(head, schema)
        strict = schemas.fit(schema, schemas.OPENAI)
        return {"name": "answer", "schema": strict or schema, "strict": strict is not None}


class ChatWriter(OpenAIWriter):
    files_in_results = False

    def path(self, stream: bool) -> str:
        return "/chat/completions"

    def fields(self, head: Head, choice: str | None, stream: bool) -> Json:
        model = self.model
        named = choice not in (None, "auto", "none", "required")
        asks_for_cache = self.provider.catalogue == "openrouter" and model.id.startswith("anthropic/")
        return {
            "model": model.id,
            "tools": [{"type": "function", "function": declaration(t, "parameters")} for t in head.tools] or None,
            "tool_choice": {"type": "function", "function": {"name": alias(choice)}} if named else choice,
            "max_completion_tokens" if self.genuine else "max_tokens": head.limit,
            "temperature": model.temperature,
            "top_p": model.top_p,
            "reasoning_effort": model.reasoning_effort,
            "cache_control": {"type": "ephemeral"} if asks_for_cache and model.prompt_cache else None,
            "stream": stream or None,
            "stream_options": {"include_usage": True} if stream and self.provider.stream_options else None,
        }

    def typed_fields(self, head: Head, schema: Schema) -> Json:
        enforced = self.json_schema(head, schema)
        if enforced is None:
            return {}
        if self.provider.json_mode == "object":
            return {"response_format": {"type": "json_object"}}
        return {"response_format": {"type": "json_schema", "json_schema": enforced}}

    def user(self, text: str, files: Sequence[Attachment]) -> list[Json]:
        if not files:
            return [{"role": "user", "content": text}]
        parts: list[Json] = [{"type": "text", "text": text}] if text else []
        for file in files:
            if file.is_image:
                parts.append({"type": "image_url", "image_url": {"url": file.url}})
            else:
                parts.append({"type": "file", "file": {"filename": file.name, "file_data": file.url}})
        return [{"role": "user", "content": parts}]

    def assistant(self, message: ChatMessage, state: Any) -> list[Json]:
        item: Json = {"role": "assistant", "content": message.content or None}
        if message.calls:
            item["tool_calls"] = [
                {
                    "id": self.call_id(call.id),
                    "type": "function",
                    "function": {"name": alias(call.name), "arguments": arguments_text(call.arguments)},
                }
                for call in message.calls
            ]
            if self.provider.needs_reasoning:
                item["reasoning_content"] = ""
        if state:
            _restore(item, message.reasoning or "", state)
        return [item]

    def result(self, message: ChatMessage, text: str, files: Sequence[Attachment]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": self.call_id(message.call_id), "content": text}]

    def conversation(self, instructions: str, messages: Sequence[ChatMessage], pieces: list[bytes]) -> list[bytes]:
        if self.provider.needs_reply_to_results:
            previous = None
            for place, message in enumerate(messages):
                if pieces[place]:
                    if (previous, message.role) == ("tool", "user"):
                        pieces[place] = BRIDGE + pieces[place]
                    previous = message.role
        if instructions:
            pieces.insert(0, encode({"role": "system", "content": instructions}))
        return [b'"messages":[', b",".join(filter(None, pieces)), b"]}"]


def _restore(item: Json, reasoning: str, state: Json) -> None:
    """Put reasoning back where the server had it."""
    field = state.get("field")
    if field == "content":
        item["content"] = [
            {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]},
            *([{"type": "text", "text": item["content"]}] if item["content"] else []),
        ]
    elif field:
        item[field] = reasoning
    if "details" in state:
        item["reasoning_details"] = [
            {key: reasoning if key in ("text", "summary") and value is True else value for key, value in d.items()}
            for d in state["details"]
        ]
    if "extra" in state:
        item["extra_content"] = state["extra"]
    for call, extra in zip(item.get("tool_calls", ()), state.get("calls", ()), strict=False):
        if extra:
            call["extra_content"] = extra


class ChatReader(Reader):
    def __init__(self, writer: Writer, head: Head, emit: Emit) -> None:
        super().__init__(writer, head, emit)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal = ""
        self._details: list[Json] = []
        self._state: Json = {}
        self._calls: list[Json] = []
        self._assembler: Assembler | None = None

    def whole(self, body: Any) -> None:
        if body.get("error") or body.get("object") == "error":
            raise reported(body.get("error") or body)
        self.usage = body.get("usage") or {}
        choice = body["choices"][0]
        self._finished(choice, choice.get("finish_reason") or "stop")
        self._calls = choice["message"].get("tool_calls") or []
        self._take(choice["message"])

    def event(self, data: Any) -> bool:
        if data.get("error") or data.get("object") == "error":
            raise reported(data.get("error") or data)
        if usage := data.get("usage") or ("x_groq" in data and data["x_groq"].get("usage")):
            self.usage = usage
        for choice in data.get("choices") or ():
            if choice.get("index"):  # only the first of several answers counts
                continue
            if delta := choice.get("delta"):
                self._take(delta)
                for fragment in delta.get("tool_calls") or ():
                    self._assembler = self._assembler or Assembler(self.head.names)
                    self._assembler.add(fragment)
            if reason := choice.get("finish_reason"):
                self._finished(choice, reason)
        return False

    def reply(self) -> Reply:
        if self._assembler is not None:
            drafts = [draft for draft in self._assembler.drafts if draft.name or draft.pieces]
            calls = [self.call(draft.id, draft.name, draft.arguments) for draft in drafts]
            extras = [draft.extra for draft in drafts]
        else:
            calls, extras = [], []
            for call in self._calls:
                function = call["function"]
                calls.append(self.call(call.get("id"), function.get("name"), function.get("arguments")))
                extras.append(call.get("extra_content"))
        reasoning = "".join(self._reasoning)
        if any(extras):
            self._state["calls"] = extras
        if self._details:
            self._state["details"] = _merged_details(self._details, reasoning)
        return self.build(
            "".join(self._text),
            calls,
            _counts(self.usage),
            reasoning=reasoning,
            refusal=self._refusal,
            state=self._state,
            cost=self.usage.get("cost"),
        )

    def _finished(self, choice: Json, reason: str) -> None:
        if choice.get("error"):
            raise reported(choice["error"])
        if reason in FAILURES:
            raise outage(f"the reply ended with {reason!r}")
        if self.finish in (None, "stop"):
            self.finish = FINISHES.get(reason, "stop")

    def _take(self, message: Json) -> None:
        content = message.get("content")
        if len(message) > 1 or content is None:
            self._take_others(message)
        if type(content) is str:
            self._text.append(content)
            self.emit("token", content)
        elif content:
            for part in content:
                if part.get("type") == "thinking":
                    thought = part["thinking"]
                    self._think("content", "".join(p if type(p) is str else p.get("text", "") for p in thought))
                elif part.get("type") == "text":
                    self._take({"content": part["text"]})

    def _take_others(self, message: Json) -> None:
        if thought := message.get("reasoning_content"):
            self._think("reasoning_content", thought)
        elif (thought := message.get("reasoning")) and type(thought) is str:
            self._think("reasoning", thought)
        elif message.get("reasoning_content") == "":  # some want even that back
            self._state.setdefault("field", "reasoning_content")
        if refusal := message.get("refusal"):
            self._refusal += refusal
        if details := message.get("reasoning_details"):
            self._details += details
        if extra := message.get("extra_content"):
            self._state["extra"] = extra

    def _think(self, field: str, thought: str) -> None:
        self._state["field"] = field
        self._reasoning.append(thought)
        self.emit("reasoning", thought)


def _counts(usage: Json) -> tuple[Any, ...]:
    read = count(usage.get("prompt_tokens"))
    cache = usage.get("prompt_tokens_details") or {}
    # Gemini and xAI leave reasoning out of the completion, but not out of the total.
    unlisted = count(usage.get("total_tokens")) - read if read else 0
    return (
        read,
        max(count(usage.get("completion_tokens")), unlisted),
        cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens"),
        cache.get("cache_write_tokens"),
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    )


def _merged_details(fragments: list[Json], reasoning: str) -> list[Json]:
    """OpenRouter's `reasoning_details`, whole. True stands for a text that is the reply's reasoning."""
    details: list[Json] = []
    texts: list[list[str]] = []
    for fragment in fragments:
        field = "summary" if "summary" in fragment else "text"
        last = details[-1] if details else {}
        goes_on = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if not details or not goes_on or "data" in fragment or last.get("signature"):
            details.append({})
            texts.append([])
        details[-1] |= {key: value for key, value in fragment.items() if value or key not in details[-1]}
        texts[-1].append(fragment.get(field) or "")
    for detail, pieces in zip(details, texts, strict=True):
        if text := "".join(pieces):
            detail["summary" if "summary" in detail else "text"] = text == reasoning or text
    return details
