"""The LLM adapter: provider protocols, retries, quotas and fallback."""

from .adapter import LLMAdapter

__all__ = ["LLMAdapter"]
