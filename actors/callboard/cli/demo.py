"""`callboard demo`: a planned task that needs no key and no network."""

import asyncio
import re
from typing import Annotated, Any

import typer

from callboard_protocol.errors import Invalid
from callboard_protocol.messages.llm import Complete
from callboard_protocol.messages.planner import MakePlan
from callboard_protocol.plan import Check, Plan, Step

from ..runtime import Runtime
from ..spec.agent import Agent
from ..spec.model import Model
from ..spec.tool import tool
from . import serve
from .common import DEFAULT_STORE, AsJson, Store, app, say
from .outcome import Advice, conclude, require_key, see_through

TASK = "What is the weather in Beijing tomorrow, and how should I travel?"
FORECAST = {"low_c": 22, "high_c": 30, "showers_percent": 60}
ADVISE = "Give travel advice for this forecast, in one sentence."
ANSWER = "Answer the user with the forecast and the advice."


def demo_agent(model: Model | None = None, *, empty_source: bool = False) -> Agent[str]:
    """The travel agent, with a scripted model unless given one. An empty first source makes it replan."""
    from ..testing import ScriptedModel

    @tool(name="weather.get_forecast", idempotent=True, check=has_data)
    async def get_forecast(city: str, day: str) -> dict[str, Any]:
        """The forecast for a city."""
        return {} if empty_source else {"city": city, "day": day, **FORECAST}

    @tool(name="weather.get_backup_forecast", idempotent=True, check=has_data)
    async def get_backup_forecast(city: str, day: str) -> dict[str, Any]:
        """The forecast for a city, from a second source."""
        return {"city": city, "day": day, **FORECAST}

    return Agent(
        "travel",
        model or ScriptedModel(scripted_reply, name="demo"),
        instructions="You give brief travel advice.",
        tools=[get_forecast, get_backup_forecast],
        planner=plan_trip,
    )


async def has_data(forecast: dict[str, Any]) -> Check:
    return Check(passed=bool(forecast), reason="" if forecast else "the source has no forecast")


async def plan_trip(request: MakePlan) -> Plan | None:
    """Try the second source if the first had nothing. There is no plan for any other setback."""
    if request.reason is not None and (request.version > 2 or request.reason.code != "check_failed"):
        return None
    source = "weather.get_forecast" if request.reason is None else "weather.get_backup_forecast"
    where = {"city": "Beijing", "day": "tomorrow"}
    steps = [
        Step(id="step_weather", type="tool", tool=source, input=where),
        Step(id="step_advice", type="llm", dependencies=["step_weather"], input=ADVISE),
        Step(id="step_answer", type="llm", dependencies=["step_weather", "step_advice"], input=ANSWER),
    ]
    return Plan(goal="Forecast and travel advice for Beijing", intent="travel_advice", entities=where, steps=steps)


def scripted_reply(request: Complete) -> str:
    """Like a model, it knows only what the request tells it."""
    prompt = request.messages[-1].content
    low, high, showers = (int(re.findall(rf'"{field}": ?(\d+)', prompt)[-1]) for field in FORECAST)
    advice = "Take an umbrella, dress lightly and go by subway." if showers >= 50 else "It is a fine day to cycle."
    if prompt.endswith(ADVISE):
        return advice
    return f"Tomorrow in Beijing: {low}–{high} °C, with a {showers}% chance of showers. {advice}"


@app.command()
def demo(
    replan: Annotated[bool, typer.Option("--replan", help="The first source has no data, so v1 becomes v2.")] = False,
    model: Annotated[str | None, typer.Option(help="A real model, such as openai:gpt-5.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Its server, such as http://localhost:8080/v1.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="CALLBOARD_API_KEY", help="That server's key.")] = None,
    ui: Annotated[bool, typer.Option("--ui", help="Then show the run in the browser.")] = False,
    store: Store = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Watch a planned task run: tomorrow's weather in Beijing, then travel advice. It needs no key."""
    if base_url and not model:
        raise Invalid("--base-url needs --model too, such as --model openai:NAME")
    if ui and store == ":memory:":
        raise Invalid("--ui reads the run back from its store, so give --store a file")
    agent = demo_agent(Model(model, base_url=base_url, api_key=api_key) if model else None, empty_source=replan)
    require_key(agent)
    source = f"the model is {model}" if model else "the model is scripted; --model uses a real one"
    say(f"The weather is canned and {source}.\n", err=as_json, bold=True)
    runtime, advice = Runtime([agent], store=store), Advice(store)
    result = asyncio.run(see_through(runtime, lambda: runtime.start(agent, TASK), advice, quiet=as_json, err=False))
    if not as_json:
        say()
    conclude(result, advice, as_json)
    if ui:
        serve.ui(store, result.run_id)
    elif not as_json and store != ":memory:":
        say(f"\nEvery step is stored: {advice.command('trace', result.run_id)}")
        if not replan:
            say(f"Watch a plan fail and get revised: {advice.command('demo')} --replan")
