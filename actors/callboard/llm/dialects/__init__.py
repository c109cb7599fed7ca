"""The four protocols. Each is a writer of requests and a reader of responses, and does no I/O."""

from .anthropic import AnthropicReader, AnthropicWriter
from .chat import ChatReader, ChatWriter
from .gemini import GeminiReader, GeminiWriter
from .reader import Reader
from .responses import ResponsesReader, ResponsesWriter
from .writer import Writer

DIALECTS: dict[str, tuple[type[Writer], type[Reader]]] = {
    "chat": (ChatWriter, ChatReader),
    "responses": (ResponsesWriter, ResponsesReader),
    "anthropic": (AnthropicWriter, AnthropicReader),
    "gemini": (GeminiWriter, GeminiReader),
}
