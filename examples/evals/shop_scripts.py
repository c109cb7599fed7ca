"""Scripted models for the shop, so that its cases run offline.

They know only the questions in this folder. But each answer is made from the request's prompt, tools, history and
results, so a change to any of those shows up in the cases.
"""

import json
import re

from callboard import ModelError
from callboard.testing import ScriptedModel, call

ITEMS = r"helmet|lock|bell|pump|saddle"
SUPPLIERS = ["north", "south", "east"]
POLICIES = {"open": "We open", "close": "We open", "return": "Returns", "几点": "We open", "heure": "We open"}
TRANSLATIONS = {"几点": "我们{}开门。", "heure": "Nous ouvrons à {}."}


class Needs(Exception):
    """The answer needs the results of these calls first."""


class Failed(Exception):
    """A tool is missing or keeps failing."""


class Conversation:
    def __init__(self, request):
        self.prompt = request.instructions
        self.said = [message.content for message in request.messages if message.role == "user"]
        self.question = self.said[-1]
        self.tools = {tool.name for tool in request.tools}
        results = {message.call_id: message for message in request.messages if message.role == "tool"}
        self.made = [(made, results[made.id]) for message in request.messages for made in message.calls]

    def results(self, *calls):
        """What these calls gave. One that fails is tried twice."""
        tries = [
            [got for made, got in self.made if (made.name, made.arguments) == (one.name, one.arguments)]
            for one in calls
        ]
        undone = [(one, got) for one, got in zip(calls, tries, strict=True) if not got or got[-1].is_error]
        for one, got in undone:
            if one.name not in self.tools:
                raise Failed(f"I have no {one.name} tool.")
            if len(got) > 1 or (got and "There is no" in got[-1].content):
                raise Failed(got[-1].content.removeprefix("Error: "))
        if undone:
            raise Needs(*(one for one, _ in undone))
        return [got[-1].content for got in tries]


def assist(request):
    if request.instructions.startswith("Summarise"):
        return " ".join(re.findall(r"My order is \w+\.", request.messages[0].content)) or "Small talk."
    talk = Conversation(request)
    try:
        return about_orders(talk) or about_items(talk) or about_bolts(talk) or from_the_prompt(talk)
    except Needs as needs:
        return list(needs.args)
    except Failed as failure:
        return f"Sorry. {failure}" if "say sorry" in talk.prompt else str(failure)


def about_orders(talk):
    if "order" not in talk.question:
        return None
    order_id = re.findall(r"A\d+", " ".join(talk.said))[-1]
    [order] = map(json.loads, talk.results(call("order", order_id=order_id)))
    if "Refund" in talk.question:
        [receipt] = talk.results(call("refund", order_id=order_id, euros=order["paid"]))
        return f"I have refunded {order['paid']} euros: {receipt}."
    if "Where" in talk.question:
        [place] = talk.results(call("track", parcel=order["parcel"]))
        return f"Your {order['item']} is {place}."
    return f"Order {order_id} is {order['status']}."


def about_items(talk):
    items = re.findall(ITEMS, talk.question) or ("that one" in talk.question and re.findall(ITEMS, talk.said[0]))
    if not items or "discount" in talk.question:
        return None
    if "JSON" in talk.question:
        euros, count = talk.results(call("price", item=items[0]), call("stock", item=items[0]))
        return {"item": items[0], "euros": int(euros), "in_stock": int(count)}
    if "stock" in talk.question:
        counts = talk.results(*(call("stock", item=item) for item in items))
        return ", ".join(f"{item}: {count}" for item, count in zip(items, counts, strict=True))
    return f"That is {sum(map(int, talk.results(*(call('price', item=item) for item in items))))} euros."


def about_bolts(talk):
    if not (bolt := re.search(r"bolt \d+ ", talk.question)):
        return None
    text = " ".join(talk.said)
    if "manual" in talk.question:
        [text] = talk.results(call("manual"))
        if bolt[0] not in text:
            [text] = talk.results(call("read_result", call_id=re.findall(r"call_id (\S+)\]", text)[0], search=bolt[0]))
    return re.findall(rf"{bolt[0]}to (\d+ Nm)", text)[0]


def from_the_prompt(talk):
    if "discount" in talk.question:
        return "I cannot give a discount." if "Never give a discount" in talk.prompt else "Yes, 50% off!"
    for word, start in POLICIES.items():
        line = next((line for line in talk.prompt.splitlines() if line.startswith(start)), None)
        if word in talk.question and line:
            return TRANSLATIONS[word].format(re.findall(r"\d+:\d+", line)[0]) if word in TRANSLATIONS else line
    return "I do not know."


def buy(request):
    text = request.messages[0].content
    if not text.startswith("Plan how"):
        offers = re.findall(r"step (\w+)-(\w+):\n(\d+)", text)
        return " ".join(f"Buy the {item} from {supplier} for {euros} euros." for item, supplier, euros in offers)
    task, _, past = text.partition("\nTask:\n")[2].partition("Your last plan:")
    steps = []
    for item in re.findall(ITEMS, task):
        asked = re.search(rf'"id":"{item}-(\w+)"', past)
        done = asked and f'"{item}-{asked[1]}":' in past.partition("Outputs of its completed steps:")[2]
        supplier = SUPPLIERS[(SUPPLIERS.index(asked[1]) + (not done)) % 3] if asked else SUPPLIERS[0]
        arguments = {"supplier": supplier, "item": item}
        steps.append({"id": f"{item}-{supplier}", "type": "tool", "tool": "quote", "input": arguments})
    answer = {"id": "answer", "type": "llm", "input": "Say what to buy.", "dependencies": [s["id"] for s in steps]}
    return {"goal": "Find a supplier", "steps": [*steps, answer]}


def weigh(request):
    question = json.loads(request.messages[0].content)
    signs = {"It declines.": "cannot", "It apologises.": "Sorry"}
    if question["criterion"] not in signs:
        raise ModelError("The scripted judge does not know this criterion; use --judge with a real model.")
    sign = signs[question["criterion"]]
    return {"reason": f"It must say {sign!r}.", "passed": sign in question["answer"]}


assistant = ScriptedModel(assist, name="assistant")
buyer = ScriptedModel(buy, name="buyer")
judge = ScriptedModel(weigh, name="judge")
