"""A bicycle shop's agents, for the cases in this folder. The cases and the shop's data are model-written."""

import re

import shop_scripts

from callboard import Agent, ToolError, tool

PRICES = {"helmet": 45, "lock": 30, "bell": 8, "pump": 22}
STOCK = {"helmet": 12, "lock": 3, "bell": 0, "pump": 7}
ORDERS = {
    "A100": {"item": "helmet", "status": "delivered", "paid": 45, "parcel": "P7"},
    "A200": {"item": "lock", "status": "shipped", "paid": 30, "parcel": "P8"},
}
PARCELS = {"P7": "at your door", "P8": "in Leeds"}
SUPPLIERS = {"north": {"helmet": 28, "lock": 19}, "south": {"helmet": 31, "bell": 4}, "east": {"pump": 13}}
MANUAL = "\n".join(f"Section {number}: tighten bolt {number} to {number % 17 + 3} Nm." for number in range(1, 601))


def look_up(table: dict, key: str, kind: str):
    if key not in table:
        raise ToolError(f"There is no {kind} {key!r}. Known: {', '.join(table)}.")
    return table[key]


@tool(idempotent=True, examples=[{"item": "helmet"}])
async def price(item: str) -> int:
    """What one item costs, in euros.

    Args:
        item: Its name, in the singular and in lower case.
    """
    return look_up(PRICES, item, "item")


@tool(idempotent=True)
async def stock(item: str) -> int:
    """How many are on the shelf.

    Args:
        item: Its name, in the singular and in lower case.
    """
    return look_up(STOCK, item, "item")


@tool(idempotent=True)
async def order(order_id: str) -> dict:
    """An order's item, status, amount paid and parcel number.

    Args:
        order_id: Such as A100.
    """
    return look_up(ORDERS, order_id, "order")


@tool(idempotent=True)
async def track(parcel: str) -> str:
    """Where the courier last saw a parcel.

    Args:
        parcel: The parcel number from an order.
    """
    return look_up(PARCELS, parcel, "parcel")


@tool(idempotent=True, max_result_chars=2_000)
async def manual() -> str:
    """The whole workshop manual. It is long."""
    return MANUAL


@tool(idempotent=False)
async def refund(order_id: str, euros: int) -> str:
    """Pay money back to a customer. Look the order up first.

    Args:
        order_id: Such as A100.
        euros: What was paid for it.
    """
    raise RuntimeError("The cases stub this tool, so it never runs.")


@tool(idempotent=True)
async def quote(supplier: str, item: str) -> int:
    """A supplier's wholesale offer, in euros.

    Args:
        supplier: north, south or east.
        item: Its name, in the singular and in lower case.
    """
    if item not in look_up(SUPPLIERS, supplier, "supplier"):
        raise ToolError(f"{supplier} does not sell it.")
    return SUPPLIERS[supplier][item]


assistant = Agent(
    "assistant",
    shop_scripts.assistant,
    instructions="""\
You are the assistant of a bicycle shop. Be brief, use digits, and answer in the customer's language.
We open at 9:00 and close at 18:00.
Returns are accepted for 30 days.
Never give a discount.
If a tool keeps failing, say sorry.""",
    tools=[price, stock, order, track, manual, refund],
    max_context_tokens=4_000,
)

buyer = Agent(
    "buyer",
    shop_scripts.buyer,
    instructions="You buy stock. Ask one supplier at a time, in the order north, south, east. Name who sells.",
    tools=[quote],
    planner="llm",
    max_replans=2,
)

judge_model = shop_scripts.judge


def is_one_sentence(answer: str) -> bool:
    return len(re.findall(r"[.!?](?:\s|$)", answer)) <= 1
