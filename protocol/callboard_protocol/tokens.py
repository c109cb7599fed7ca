"""Counting tokens without a tokenizer. It errs high, most of all for code, JSON and Chinese."""

from collections.abc import Sequence

from .chat import ChatMessage, FileRef

TOKEN = 15
MESSAGE_OVERHEAD = 6
IMAGE_TOKENS = 1_600
PDF_BYTES_PER_TOKEN = 25

_PROSE = b"abcdefghijklmnopqrstuvwxyz "
_LEAD_BYTES = bytes(range(0xC0, 0x100))


def text_tokens(text: str) -> int:
    return -(-_text_weight(text) // TOKEN)


def message_tokens(message: ChatMessage) -> int:
    return -(-weight((message,)) // TOKEN)


def weight(messages: Sequence[ChatMessage]) -> int:
    """The count in parts of a `TOKEN`. It adds up exactly, however the messages are grouped."""
    parts: list[str] = []
    tokens = MESSAGE_OVERHEAD * len(messages)
    for message in messages:
        parts += message.content, message.call_id
        if message.role == "assistant":
            parts.append(message.reasoning or "")
            for call in message.calls:
                parts += call.id, call.name, call.arguments
                tokens += MESSAGE_OVERHEAD
        elif message.files:
            tokens += sum(map(_file_tokens, message.files))
    return tokens * TOKEN + _text_weight("".join(parts))


def _text_weight(text: str) -> int:
    """Three characters of prose make a token. Capitals, digits, signs and Cyrillic cost 0.8 each, Chinese 1.6."""
    encoded = text.encode()
    dense = encoded.translate(None, _PROSE)
    prose = len(encoded) - len(dense)
    if len(encoded) != len(text):
        dense = dense.translate(None, _LEAD_BYTES)
    return 5 * prose + 12 * len(dense)


def _file_tokens(file: FileRef) -> int:
    if file.media_type == "application/pdf":
        return max(IMAGE_TOKENS, file.size // PDF_BYTES_PER_TOKEN)
    return IMAGE_TOKENS if file.media_type.startswith("image/") else 0
