"""Counting tokens without a tokenizer. It errs high, most of all for code, JSON and Chinese."""

from .chat import ChatMessage, FileRef

MESSAGE_OVERHEAD = 6
IMAGE_TOKENS = 1_600
PDF_BYTES_PER_TOKEN = 25

_PROSE = b"abcdefghijklmnopqrstuvwxyz "
_LEAD_BYTES = bytes(range(0xC0, 0x100))


def text_tokens(text: str) -> int:
    """Three characters of prose make a token. Capitals, digits, signs and Cyrillic cost 0.8 each, Chinese 1.6."""
    encoded = text.encode()
    dense = encoded.translate(None, _PROSE)
    prose = len(encoded) - len(dense)
    if len(encoded) != len(text):
        dense = dense.translate(None, _LEAD_BYTES)
    return (5 * prose + 12 * len(dense) + 14) // 15


def message_tokens(message: ChatMessage, files: bool = True) -> int:
    text = message.content + message.call_id + (message.reasoning or "")
    for call in message.calls:
        text += call.id + call.name + call.arguments
    total = MESSAGE_OVERHEAD * (1 + len(message.calls)) + text_tokens(text)
    return total + sum(map(_file_tokens, message.files)) if files and message.files else total


def _file_tokens(file: FileRef) -> int:
    if file.media_type == "application/pdf":
        return max(IMAGE_TOKENS, file.size // PDF_BYTES_PER_TOKEN)
    return IMAGE_TOKENS if file.media_type.startswith("image/") else 0
