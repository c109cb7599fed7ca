"""A support bot in FastAPI: per-user deps, a refund that needs a manager, and a chat that survives a refresh.

    uvicorn app:app --app-dir examples/support_bot

Open http://127.0.0.1:8000 and ask for a refund of order 1001. Then sign in as the manager, in a private window.
The model is scripted unless SUPPORT_MODEL names a real one, such as openai:gpt-5.
"""

import contextlib
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from callboard import Agent, RunContext, Runtime, ToolContext, ToolError, tool
from callboard.server import Caller, create_app
from callboard.testing import ScriptedModel, call

PEOPLE = {"ada": Caller("ada"), "bob": Caller("bob"), "manager": Caller("manager", "approver")}
ORDERS = {
    "ada": {"1001": {"item": "kettle", "price": 40, "status": "delivered"}},
    "bob": {"1002": {"item": "lamp", "price": 25, "status": "shipped"}},
}


@dataclass
class Account:
    """Tools reach orders only through this, so the model cannot talk its way to another customer's."""

    orders: dict[str, dict[str, Any]]

    def order(self, number: str) -> dict[str, Any]:
        if number not in self.orders:
            raise ToolError(f"you have no order {number}")
        return self.orders[number]


def account_of(run: RunContext) -> Account:
    return Account(ORDERS.get(run.user_id or "", {}))


@tool(idempotent=True)
async def find_order(number: str, context: ToolContext[Account]) -> str:
    """Look up one of the customer's orders."""
    order = context.deps.order(number)
    return f"Your {order['item']} is {order['status']}."


@tool(approval=True)
async def refund(number: str, context: ToolContext[Account]) -> str:
    """Refund one of the customer's orders in full."""
    order = context.deps.order(number)
    if order["status"] == "refunded":
        raise ToolError(f"order {number} has been refunded already")
    order["status"] = "refunded"
    return f"${order['price']} for your {order['item']} is on its way back to you."


def scripted_reply(request: Any) -> Any:
    last = request.messages[-1]
    if last.role == "tool":
        return last.content
    if number := re.search(r"\d+", last.content):
        return call("refund" if "refund" in last.content.lower() else "find_order", number=number[0])
    return "Which order is this about? I can look it up or refund it."


support = Agent(
    "support",
    os.environ.get("SUPPORT_MODEL") or ScriptedModel(scripted_reply),
    instructions="You help a shop's customers with their orders. Be brief.",
    tools=[find_order, refund],
)
runtime = Runtime([support], store=os.environ.get("CALLBOARD_STORE", "support.db"), deps=account_of)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with runtime:  # a mounted app gets no lifespan events, so the host opens the runtime
        yield


app = FastAPI(lifespan=lifespan)


# This sign-in takes anyone's word for who they are. Put your own session check in its place.
@app.get("/sign-in/{name}")
def sign_in(name: str) -> RedirectResponse:
    response = RedirectResponse("/agents/#/inbox" if name == "manager" else "/")
    response.set_cookie("name", name, httponly=True, samesite="strict")
    return response


async def authenticate(request: Request) -> Caller | None:
    return PEOPLE.get(request.cookies.get("name", ""))


app.mount("/agents", create_app(runtime, authenticate=authenticate))
app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
