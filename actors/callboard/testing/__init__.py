"""For testing agents and plug-ins without a provider."""

from .conformance import check_plugin, probe_agent
from .crashes import CRASHES, RESTARTS, Trial, crash_everywhere
from .scripted import ScriptedModel, call

__all__ = ["CRASHES", "RESTARTS", "ScriptedModel", "Trial", "call", "check_plugin", "crash_everywhere", "probe_agent"]
