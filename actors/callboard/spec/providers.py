"""What each prefix of a model's name stands for."""

from dataclasses import dataclass, replace
from typing import Literal

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
IMAGES_AND_PDF = (*IMAGES, "application/pdf")


@dataclass(frozen=True, kw_only=True)
class Provider:
    protocol: Literal["chat", "responses", "anthropic", "gemini"] = "chat"
    base_url: str | None
    base_variable: str | None = None
    """The environment variable that replaces `base_url`."""
    key_variables: tuple[str, ...]
    key_header: str = "authorization"
    other_urls: tuple[str, ...] = ()
    """More addresses of the provider's own."""
    self_hosted: bool = False
    """The address is the user's, so the key in the environment goes wherever they say."""
    catalogue: str | None = None
    """The provider's id in genai-prices."""
    media: tuple[str, ...] = IMAGES
    """Prefixes of the media types that it can be shown."""
    call_id: str = ".+"
    """The call ids that it takes."""

    # Where speakers of Chat Completions differ:
    json_mode: Literal["schema", "object"] = "schema"
    needs_reasoning: bool = False
    """Every message with calls must carry `reasoning_content`."""
    needs_reply_to_results: bool = False
    """A user message may not follow a tool's result."""
    stream_options: bool = True


_OPENAI = Provider(
    base_url="https://api.openai.com/v1",
    base_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    other_urls=("https://eu.api.openai.com", "https://us.api.openai.com"),
    catalogue="openai",
    media=IMAGES_AND_PDF,
    call_id=".{1,40}",
)
_AZURE = replace(
    _OPENAI,
    base_url=None,
    base_variable="AZURE_OPENAI_BASE_URL",
    key_variables=("AZURE_OPENAI_API_KEY",),
    key_header="api-key",
    other_urls=(),
    self_hosted=True,
    catalogue="azure",
)

PROVIDERS = {
    "openai": _OPENAI,
    "openai-responses": replace(_OPENAI, protocol="responses", call_id=".{1,64}"),
    "anthropic": Provider(
        protocol="anthropic",
        base_url="https://api.anthropic.com/v1",
        base_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY",),
        key_header="x-api-key",
        catalogue="anthropic",
        media=IMAGES_AND_PDF,
        call_id="[A-Za-z0-9_-]{1,128}",
    ),
    "gemini": Provider(
        protocol="gemini",
        base_url="https://generativelanguage.googleapis.com/v1beta",
        base_variable="GOOGLE_GEMINI_BASE_URL",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        key_header="x-goog-api-key",
        catalogue="google",
        media=("image/png", "image/jpeg", "image/webp", "image/hei", "application/pdf", "audio/", "video/"),
    ),
    "azure": _AZURE,
    "azure-responses": replace(_AZURE, protocol="responses", call_id=".{1,64}"),
    "deepseek": Provider(
        base_url="https://api.deepseek.com/v1",
        key_variables=("DEEPSEEK_API_KEY",),
        catalogue="deepseek",
        media=(),
        json_mode="object",
        needs_reasoning=True,
    ),
    "groq": Provider(
        base_url="https://api.groq.com/openai/v1",
        key_variables=("GROQ_API_KEY",),
        catalogue="groq",
        json_mode="object",
    ),
    "mistral": Provider(
        base_url="https://api.mistral.ai/v1",
        key_variables=("MISTRAL_API_KEY",),
        catalogue="mistral",
        call_id="[A-Za-z0-9]{9}",
        needs_reply_to_results=True,
        stream_options=False,
    ),
    "openrouter": Provider(
        base_url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        catalogue="openrouter",
        media=IMAGES_AND_PDF,
    ),
    "qwen": Provider(
        base_url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        key_variables=("DASHSCOPE_API_KEY",),
        other_urls=("https://dashscope.aliyuncs.com", "https://dashscope-us.aliyuncs.com"),
        json_mode="object",
    ),
    "ollama": Provider(
        base_url="http://localhost:11434/v1",
        base_variable="OLLAMA_BASE_URL",
        key_variables=("OLLAMA_API_KEY",),
        other_urls=("https://ollama.com",),
    ),
    "vllm": Provider(
        base_url="http://localhost:8000/v1",
        base_variable="VLLM_BASE_URL",
        key_variables=("VLLM_API_KEY",),
        self_hosted=True,
    ),
    "llamacpp": Provider(
        base_url="http://localhost:8080/v1",
        base_variable="LLAMACPP_BASE_URL",
        key_variables=("LLAMA_API_KEY",),
        self_hosted=True,
    ),
}
