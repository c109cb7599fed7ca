from typing import Annotated

from pydantic import BaseModel, Field

from callboard import Agent, Tool, tool
from callboard.evals import check_contracts
from callboard.tools import Toolset


class Address(BaseModel):
    """Where it goes."""

    city: str = Field(description="The town.")
    street: str


def ship(to: Address, kilos: Annotated[int, Field(description="Its weight.")], note: str = ""):
    """Ship a parcel."""


def count(n: Annotated[int, Field(description="How many.")]):
    """Count sheep."""


def plain(name, description, **options):
    return Tool(name=name, description=description, handler=print, **{"idempotent": False, **options})


async def test_each_fault_is_found_and_a_sound_tool_has_none():
    examples = [{"n": 1}, {"n": "many"}, {"n": "2"}, {"n": 1, "m": 2}]
    tools = [
        plain("sound", "Open the door."),
        plain("silent", " ", examples=[{}]),
        plain("orders", "Search the orders of a customer by date."),
        plain("orders_again", "Searches the orders of a customer, by date"),
        plain("weather", "查询一个城市今天的天气预报"),
        plain("weather_again", "查询一个城市今天的天气预报。"),
        tool(ship, idempotent=False),
        tool(count, idempotent=True, examples=examples),
        tool(lambda: None, name="undeclared", description="Ring the bell."),
        Agent("helper"),
    ]
    plugin = Toolset([plain("outside", "")], agents="helper")
    contracts = await check_contracts([Agent("main", tools=tools)], {"actors": [plugin]})
    found = {one.tool: one for one in contracts}
    assert {name: [finding.code for finding in one.findings] for name, one in found.items() if one.findings} == {
        "silent": ["no_description"],
        "orders_again": ["similar_description"],
        "weather_again": ["similar_description"],
        "ship": ["undescribed_parameter"],
        "count": ["bad_example"] * 3,
        "undeclared": ["undeclared_idempotency"],
        "helper": ["no_description"],
        "outside": ["no_description"],
    }
    assert found["ship"].findings[0].message == "no description for: note, Address.street"
    assert 20 < found["sound"].tokens < found["ship"].tokens
