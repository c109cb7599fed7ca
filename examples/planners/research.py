"""Parallel research: a child run for each topic, all at once, and then one report.

    callboard run examples/planners/research.py "solar, wind, tides"

The models are scripted and the notes are canned. Set MODEL, to openai:gpt-5 say, for a real model.
"""

import os
import re

from callboard import Agent, Plan, Step, tool
from callboard.testing import ScriptedModel, call

NOTES = {
    "solar": "Solar output peaks at midday.",
    "wind": "Wind is steadier at sea.",
    "tides": "Tides can be predicted years ahead.",
}


@tool(idempotent=True)
async def read_notes(topic: str) -> str:
    """What the library holds on a topic."""
    return NOTES.get(topic.lower(), f"Nothing is known about {topic}.")


def parallel_research(request) -> Plan | None:
    if request.previous is not None:
        return None
    topics = [topic.strip() for topic in request.input.split(",") if topic.strip()]
    studies = [
        Step(id=f"study_{number}", type="agent", agent="researcher", input=f"Research: {topic}", retries=1)
        for number, topic in enumerate(topics, 1)
    ]
    report = Step(id="report", type="llm", dependencies=[step.id for step in studies], input="Report the findings.")
    return Plan(goal="Research each topic, then report", steps=[*studies, report])


def look_up(request):
    return call("read_notes", topic=request.messages[-1].content.rpartition("Research: ")[2])


def repeat_result(request) -> str:
    return request.messages[-1].content


def join_findings(request) -> str:
    return " ".join(re.findall(r"step study_\d+:\n(.*)", request.messages[-1].content))


MODEL = os.environ.get("MODEL")
researcher = Agent("researcher", MODEL or ScriptedModel(look_up, repeat_result), tools=[read_notes])
# `tools` makes the researcher known to any runtime that is given the editor.
editor = Agent("editor", MODEL or ScriptedModel(join_findings), tools=[researcher], planner=parallel_research)
