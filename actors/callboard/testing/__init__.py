"""For testing agents and plug-ins without a provider."""

from .conformance import check_plugin, probe_agent
from .scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call", "check_plugin", "probe_agent"]
