"""Retrieve, then answer. If the search finds nothing, plan again with a looser one.

    callboard run examples/planners/retrieve.py "When do refunds arrive?"
    callboard run examples/planners/retrieve.py "Are returned parcels refundable?"

The model is scripted: it quotes what was retrieved. Set MODEL, to openai:gpt-5 say, for a real one.
"""

import os
import re

from callboard import Agent, Plan, Step, tool
from callboard.testing import ScriptedModel

HANDBOOK = [
    "Refunds arrive within five working days.",
    "Shipping is free above 50 euros.",
    "Gift cards never expire.",
]


@tool(idempotent=True)
async def search(query: str, loose: bool = False) -> list[str]:
    """Passages of the handbook that share a word with the query, or if loose the start of one."""

    def terms(text: str) -> set[str]:
        return {word[:5] if loose else word for word in re.findall(r"\w{4,}", text.lower())}

    return [passage for passage in HANDBOOK if terms(passage) & terms(query)]


def retrieve_then_answer(request) -> Plan | None:
    if request.version > 2:
        return None  # the run fails with the cause, and the model is never asked to make something up
    arguments = {"query": request.input, "loose": request.version == 2}
    return Plan(
        goal="Answer from the handbook",
        steps=[
            Step(id="retrieve", type="tool", tool="search", input=arguments, check="not_empty"),
            Step(id="answer", type="llm", dependencies=["retrieve"], input="Answer from these passages alone."),
        ],
    )


def quote(request) -> str:
    return " ".join(passage for passage in HANDBOOK if passage in request.messages[-1].content)


agent = Agent("handbook", os.environ.get("MODEL") or ScriptedModel(quote), tools=[search], planner=retrieve_then_answer)
