"""For testing agents and plug-ins without a provider."""

from .scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
