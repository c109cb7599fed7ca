"""The viewer and the example's chat page, in headless Chromium."""

import asyncio
import runpy
import shutil
import threading
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright, expect

from callboard import Agent, Deferred, LocalModel, tool
from callboard.cli.demo import TASK, demo_agent
from callboard.testing import ScriptedModel, call
from callboard_protocol.chat import Reply
from callboard_protocol.events import FACTS
from tests.llm.llama import require
from tests.server.site import serving
from tests.support import journal

ROOT = Path(__file__).parents[2]
HOSTILE = "<img src=x onerror=alert(1)></pre><script>alert(1)</script>"
LANES = ["User", "API", "Planner", "Runtime", "Executor", "Tool registry", "External tool", "State store", "LLM"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
async def browser():
    require(shutil.which("chromium"), "Chromium is not on the PATH; run scripts/browser.sh")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """A page on which a script error, a breach of the content policy or a request to elsewhere fails the test."""
    page = await browser.new_page(viewport={"width": 1400, "height": 860})
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    page.on("request", lambda sent: "token" in sent.url and faults.append(sent.url))
    yield page
    await page.close()
    assert not faults


async def visit(page, site, path):
    await page.goto(f"{site.url}/#/{path}{'&' if '?' in path else '?'}token=root")


def fact(page, label):
    return page.locator(f'[data-fact="{label}"] > b')


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_the_token_is_asked_for_and_kept_out_of_the_address(site, page):
    await page.goto(f"{site.url}/#/?token=wrong")
    await page.get_by_label("Token").fill("root")
    await button(page, "Continue").click()
    await expect(page.get_by_text("no runs yet")).to_be_visible()
    assert "token" not in page.url and not await page.context.cookies()


async def test_the_list_filters_and_pages(site, page):
    await asyncio.gather(*(site.runtime.run("echo", "hi") for _ in range(55)))
    failed = await site.runtime.run("doomed", "go", user_id="ada")
    await visit(page, site, "runs")
    await expect(page.locator("tbody tr")).to_have_count(50)
    await page.get_by_text("Older").click()
    await expect(page.locator("tbody tr")).to_have_count(6)
    await page.get_by_label("Status").select_option("failed")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_text(failed.run_id).click()
    await button(page, "Retry").click()
    await expect(page.locator(".label", has_text="retried by operator")).to_have_count(1)


async def test_stepping_through_a_replanned_run(open_site, page):
    site = await open_site(demo_agent(empty_source=True))
    run = await site.runtime.start("travel", TASK)
    await run.result()
    events = await journal(run)
    await visit(page, site, f"runs/{run.id}")
    await expect(page.locator(".lane-heads span")).to_have_text(LANES)
    await expect(fact(page, "Run status")).to_have_text("completed")
    await page.keyboard.press("Home")
    for event in events:
        state = await run.state(at=event.seq)
        await expect(fact(page, "Events")).to_have_text(str(event.seq))
        shown = await page.locator(".standing .fact > b").all_text_contents()
        version = f"v{state['plan']['version']}" if state["plan"] else "–"
        assert shown[:2] == [state["status"], version] and shown[5] == str(len(state["observations"]))
        assert shown[3] == (", ".join(state["current_steps"]) or "–")
        assert len(await page.locator(".caption .muted").text_content()) > 10
        await page.keyboard.press("ArrowRight")
    await button(page, "Back").click()
    await expect(page.locator(".changed")).to_have_text([f"seq: {len(events) - 1}", 'status: "completed"'])
    await page.get_by_role("tab", name="Plan").click()
    await expect(page.locator(".step .change")).to_have_text(
        ["replaced: tool was weather.get_forecast", "kept", "kept"]
    )
    await button(page, "v1").click()
    await expect(page.locator(".step .pill")).to_have_text(["failed its check", "pending", "pending"])
    await page.get_by_role("tab", name="Waterfall").click()
    await expect(page.locator(".name b")).to_have_text(["tool", "tool", "model", "model"])
    await page.locator(".row").last.click()
    await page.get_by_role("tab", name="Request").click()
    sent = site.runtime.agents["travel"].models[0].requests[-1]
    await expect(page.locator('[data-role="user"] pre')).to_have_text(sent.messages[-1].content)
    await expect(fact(page, "Model")).to_have_text("scripted:demo")


async def test_every_event_type_has_its_words(site, page):
    await visit(page, site, "runs")
    source = await page.evaluate("import('./static/narrate.js').then((module) => Object.keys(module.STORIES))")
    assert set(source) == set(FACTS)


async def test_a_late_result_is_shown_as_the_tools_own(open_site, page):
    gate = threading.Event()
    mail = tool(lambda: gate.wait(20) and "sent", name="mail", timeout=0.01)
    site = await open_site(Agent("slow", ScriptedModel(call("mail"), "done"), tools=[mail]))
    run = await site.runtime.start("slow", "go")
    await run.result()
    gate.set()
    while (await run.state())["unknown"]:
        await asyncio.sleep(0.01)
    await visit(page, site, f"runs/{run.id}")
    await expect(page.locator(".caption")).to_contain_text("mail answers after all: sent")


class Talking(LocalModel):
    talking = True

    async def complete(self, request, emit):
        while self.talking:
            emit("token", "so far ")
            await asyncio.sleep(0.05)
        return Reply(text="the whole answer")


async def test_a_live_run_shows_its_tokens_and_follows_to_the_end(open_site, page):
    model = Talking("local:talking")
    site = await open_site(Agent("live", model))
    run = await site.runtime.start("live", "go", stream=True)
    await visit(page, site, f"runs/{run.id}")
    await expect(page.locator(".typing")).to_contain_text("so far")
    model.talking = False
    await expect(page.locator(".caption")).to_contain_text("The run answers: the whole answer")
    await expect(page.locator(".heading .pill")).to_have_text("completed")


async def test_the_inbox_decides_and_resolves(open_site, page):
    @tool(approval=True)
    async def wire(account: int, memo: str):
        return Deferred()

    script = call("wire", account=2**70 + 1, memo="a\u202eb"), lambda request: request.messages[-1].content
    site = await open_site(Agent("bank", ScriptedModel(*script), tools=[wire]))
    run = await site.runtime.start("bank", "go")
    await visit(page, site, "inbox")
    await expect(page.locator(".call pre")).to_have_text(f'{{ "account": {2**70 + 1}, "memo": "a\\u202eb" }}')
    await button(page, "Approve").click()
    await page.get_by_label("The result").fill('{"sent": true}')
    await button(page, "It succeeded").click()
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert (await run.result()).output == '{"sent":true}'
    run = await site.runtime.start("bank", "go")
    await visit(page, site, f"runs/{run.id}")
    await page.get_by_label("Reason").fill("too much")
    await button(page, "Reject").click()
    await expect(page.locator(".caption")).to_contain_text("The run answers: too much")


async def test_hostile_text_stays_text_on_every_page(open_site, page):
    @tool(name=HOSTILE, approval=True)
    async def echo(text: str):
        return {HOSTILE: text}

    case = {"name": HOSTILE, "tags": [HOSTILE], "passed": False, "run_id": HOSTILE, "failures": [HOSTILE]}
    score = {"passed": 0, "total": 1}
    result = {
        "name": HOSTILE,
        "model": HOSTILE,
        "definition": "d",
        "by_tag": {HOSTILE: score},
        "cases": [case],
        **score,
    }
    model = ScriptedModel(call(HOSTILE, text=HOSTILE), HOSTILE)
    site = await open_site(Agent(HOSTILE, model, tools=[echo]), Agent("(eval)", ScriptedModel(result), output=dict))
    await site.runtime.run("(eval)", "")
    await site.runtime.run(HOSTILE, HOSTILE)
    run = await site.runtime.start(HOSTILE, HOSTILE, run_id=HOSTILE, session_id=HOSTILE, user_id=HOSTILE)
    await run.approve((await run.result()).pending[0].id, by=HOSTILE)
    await run.result()
    for path, where, clicks in (
        ("runs", "tbody", []),
        ("inbox", ".call pre", []),
        ("metrics", ".stack tbody", []),
        ("evals", ".eval tbody", ["summary"]),
        (f"runs/{quote(HOSTILE, safe='')}", ".json", []),
        (f"runs/{quote(HOSTILE, safe='')}", ".message >> nth=2", ["text=Request", "text=Waterfall", "text='Plan'"]),
    ):
        await visit(page, site, path)
        for target in clicks:
            await page.click(target)
        await expect(page.locator(where).first).to_contain_text(HOSTILE)
        await expect(page.locator("main img, main script, #notice:visible")).to_have_count(0)


async def test_metrics_show_what_ran(site, page):
    for agent in ("echo", "echo", "echo", "doomed"):
        await site.runtime.run(agent, "go")
    await visit(page, site, "metrics?days=7")
    await expect(fact(page, "Success")).to_have_text("75.0%")
    await expect(page.locator(".chart").first.locator(".column")).to_have_count(7)
    await expect(fact(page, "Active runs")).to_have_text("0")


async def test_a_long_run_builds_only_the_rows_in_view(open_site, page):
    async def touch(number: int):
        return number

    script = [call("touch", number=number) for number in range(2500)], "done"
    site = await open_site(Agent("wide", ScriptedModel(*script), tools=[touch]))
    run_id = (await site.runtime.run("wide", "go")).run_id
    await visit(page, site, f"runs/{run_id}")
    await expect(page.locator('.row[data-tense="now"]')).to_contain_text("done")
    await expect(page.locator('.row[data-tense="now"]')).to_be_in_viewport()
    await expect(fact(page, "Tool calls")).to_have_text("2,500")
    assert await page.locator(".row").count() < 100


async def test_the_support_bot_survives_a_refresh_and_needs_its_manager(browser, page, store, monkeypatch):
    monkeypatch.setenv("CALLBOARD_STORE", store)
    bot = runpy.run_path(str(ROOT / "examples/support_bot/app.py"))

    async def ask(text):
        await page.get_by_label("Message").fill(text)
        await page.keyboard.press("Enter")

    async with serving(bot["app"]) as url, await browser.new_context() as office:
        await page.goto(f"{url}/sign-in/ada")
        await ask("Where is 1002?")
        await expect(page.locator("#chat")).to_contain_text("you have no order 1002")
        await ask("Please refund 1001")
        await expect(page.get_by_role("status")).to_contain_text("Waiting for a manager")
        await page.reload()
        await expect(page.get_by_role("status")).to_contain_text("Waiting for a manager")
        assert bot["ORDERS"]["ada"]["1001"]["status"] == "delivered"
        manager = await office.new_page()
        await manager.goto(f"{url}/sign-in/manager")
        await button(manager, "Approve").click()
        said = ["Where is 1002?", "Error: you have no order 1002", "Please refund 1001"]
        said += ["$40 for your kettle is on its way back to you."]
        await expect(page.locator("#chat p:visible")).to_have_text(said)
