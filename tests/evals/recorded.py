"""Runs of every shape, for replay and fork. Each scene's tools note in `ran` that they really ran."""

import asyncio
from dataclasses import dataclass, field

from callboard import Agent, Blocked, Deferred, File, Hooks, ModelError, Plan, Step, ToolContext, ToolError, tool
from callboard.testing import ScriptedModel, call


@dataclass
class Scene:
    ran: list = field(default_factory=list)

    def __post_init__(self):
        @tool(idempotent=True, pin=["key"])
        async def look(key: str, delay: float = 0) -> dict:
            """Look something up."""
            self.ran.append(("look", key))
            await asyncio.sleep(delay)
            if key == "bad":
                raise ToolError("no such key")
            return {"key": key, "text": "long " * 300 * key.startswith("long")}

        @tool(idempotent=False)
        async def send(to: str, delay: float = 0) -> str:
            """Send a letter."""
            self.ran.append(("send", to))
            await asyncio.sleep(delay)
            if to == "void":
                raise TimeoutError
            return f"sent to {to}"

        @tool(approval=True)
        async def pay(euros: int) -> str:
            """Pay."""
            self.ran.append(("pay", euros))
            return "paid"

        self.look, self.send, self.pay = look, send, pay

    def agent(self, *script, name="clerk", **options):
        options = {"instructions": "Be brief.", "tools": [self.look, self.send, self.pay], **options}
        return Agent(name, ScriptedModel(*script), **options)

    async def drive(self, runtime, agent):
        return await runtime.run(agent, "go", session_id="s", user_id="ann")


class Parallel(Scene):
    def build(self):
        batch = [call("send", to="a", delay=0.03), call("look", key="k", delay=0.01), call("send", to="b")]
        return self.agent(batch, [call("look", key="bad"), call("nope"), call("look")], "done")


class Approvals(Scene):
    def build(self):
        return self.agent([call("pay", euros=n) for n in (1, 2, 3)] + [call("look", key="k")], "done")

    async def drive(self, runtime, agent):
        run = await runtime.start(agent, "go")
        first, second, third = (await run.result()).pending
        await run.pause()
        await run.approve(first.id)
        await run.reject(second.id, "too much")
        await run.resolve(third.id, "paid by hand")
        await run.resume()
        return await run.result()


class Unknown(Scene):
    def build(self):
        return self.agent(call("send", to="void"), call("send", to="b"), "done")

    async def drive(self, runtime, agent):
        run = await runtime.start(agent, "go")
        await run.approve((await run.result()).pending[0].id)
        return await run.result()


class Settled(Scene):
    """A step's unknown outcome is resolved while its repeat is held."""

    retries = 1

    def build(self):
        mail = Step(id="mail", type="tool", tool="send", input={"to": "void"}, retries=self.retries)
        return self.agent("done", planner=Plan(steps=[mail, Step(id="say", type="llm", dependencies=["mail"])]))

    async def drive(self, runtime, agent):
        run = await runtime.start(agent, "go")
        result = await run.result()
        await run.resolve(result.unknown[0].id, "it went")
        if result.status == "failed":
            await run.retry()
        return await run.result()


class SettledAndRetried(Settled):
    retries = 0


class SettledInChild(Settled):
    def build(self):
        return self.agent(call("clerk", input="go"), "done", name="boss", tools=[super().build()])


class SharedSummary(Scene):
    """The model refuses a long history, and parallel steps go on from one summary of it."""

    def build(self):
        def reply(request):
            if request.instructions.startswith("Summarise"):
                return "They talked."
            if sum(len(message.content) for message in request.messages) > 5000:
                raise ModelError("too long", code="context_overflow")
            return "done"

        steps = [Step(id="first", type="llm"), *(Step(id=id, type="llm", dependencies=["first"]) for id in "ab")]
        return self.agent(reply, planner=Plan(steps=steps))

    async def drive(self, runtime, agent):
        history = [{"role": role, "content": "old talk " * 100} for role in ("user", "assistant") * 4]
        await runtime.import_messages("s", history, user_id="ann")
        return await super().drive(runtime, agent)


class Postponed(Scene):
    def build(self):
        async def later(ctx: ToolContext):
            self.ran.append(("later",))
            ctx.progress("asked")
            return Deferred()

        return self.agent(call("later"), "done", tools=[later])

    async def drive(self, runtime, agent):
        run = await runtime.start(agent, "go")
        await run.resolve((await run.result()).pending[0].id, "at last")
        return await run.result()


def looking(id, key, *dependencies, delay=0):
    return Step(id=id, type="tool", tool="look", input={"key": key, "delay": delay}, dependencies=list(dependencies))


class Replanned(Scene):
    """Only because `slow` fails late does `second` start under the first plan."""

    def build(self):
        def planner(request):
            kept = [looking("first", "a", delay=0.01), looking("second", "b", "first")]
            slow = looking("slow", "bad", delay=0.06) if request.version == 1 else looking("slow", "good")
            return Plan(steps=[slow, *kept, Step(id="sum", type="llm", dependencies=["slow", "second"], check=bool)])

        return self.agent("done", planner=planner)


class Drafted(Scene):
    def build(self):
        def plan(key):
            steps = [{"id": "mail", "type": "tool", "tool": "send", "input": {"to": "a"}}]
            steps.append(
                {"id": "find", "type": "tool", "tool": "look", "input": {"key": key}, "dependencies": ["mail"]}
            )
            return {"steps": [*steps, {"id": "say", "type": "llm", "dependencies": ["find"]}]}

        return self.agent("not a plan", plan("bad"), plan("good"), "done", planner="llm")


class Family(Scene):
    def build(self):
        steps = [looking("one", "x", delay=0.01), Step(id="two", type="tool", tool="send", input={"to": "c"})]
        planned = Agent("planned", tools=[self.look, self.send], planner=Plan(steps=steps))
        helper = self.agent(call("planned", input="deep"), "helped", name="helper", tools=[planned])
        closer = self.agent(None, None, "done", name="closer")
        batch = [call("helper", input="one"), call("helper", input="two")]
        return self.agent(batch, call("transfer_to_closer"), tools=[helper], handoffs=[closer])


class Compacted(Scene):
    def build(self):
        def reply(request):
            if request.instructions.startswith("Summarise"):
                return "They looked things up."
            return call("look", key=f"long{request.turn}") if request.turn < 4 else "done"

        return self.agent(reply, tools=[self.look], max_context_tokens=1500)

    async def drive(self, runtime, agent):
        history = [{"role": role, "content": "old talk " * 60} for role in ("user", "assistant") * 3]
        await runtime.import_messages("s", history, user_id="ann")
        await super().drive(runtime, agent)
        return await super().drive(runtime, agent)


class WithFiles(Scene):
    def build(self):
        async def scan():
            self.ran.append(("scan",))
            return ["a scan", File(data=b"scanned", media_type="image/png")]

        return self.agent(call("scan"), "done", tools=[tool(scan, idempotent=True)])

    async def drive(self, runtime, agent):
        return await runtime.run(agent, ["go", File(data=b"photo", media_type="image/png")])


class Hooked(Scene):
    """None of these hooks gives the same if it is applied twice."""

    def build(self):
        hooks = Hooks(
            on_input=lambda text: text + "!",
            after_tool=lambda output: [output],
            after_model=lambda text: text and text + "e",
            before_tool=lambda arguments: {"key": arguments["key"] + "+"},
        )
        return self.agent(call("look", key="k"), "don", hooks=hooks, instructions=lambda run: f"Help {run.user_id}.")


class Retried(Scene):
    def build(self):
        def flaky(request):
            if not self.ran.count("failed"):
                self.ran.append("failed")
                raise ModelError("down", code="outage")
            return "done"

        return self.agent(call("send", to="a"), flaky)

    async def drive(self, runtime, agent):
        run = await runtime.start(agent, "go")
        assert (await run.result()).status == "failed"
        await run.retry()
        return await run.result()


class Guarded(Scene):
    """Rules that use deps, a step that times out and a reply that is blocked, each followed by another plan."""

    def build(self):
        def allowed(arguments, context):
            return context.deps.allows

        def guard(text):
            if text == "rude":
                raise Blocked("mind your language")

        async def reply(request):
            step = request.step
            await asyncio.sleep(5 if step == "v2" else 0)
            return "rude" if step == "v3" else "done"

        def planner(request):
            if request.version == 1:
                return Plan(steps=[Step(id="v1", type="tool", tool="secret")])
            return Plan(
                steps=[Step(id=f"v{request.version}", type="llm", timeout=0.05 if request.version == 2 else 60)]
            )

        secret = tool(lambda: self.ran.append("secret"), name="secret", authorize=allowed)
        return self.agent(reply, tools=[secret], planner=planner, hooks=Hooks(after_model=guard))


SCENES = [Parallel, Approvals, Unknown, Postponed, Replanned, Drafted, Family, Compacted, WithFiles, Hooked, Retried]
SCENES += [Settled, SettledInChild, SharedSummary]


async def events_of(runtime, run_id):
    return [event async for event in (await runtime.get(run_id)).events(wait=False)]


async def family_of(runtime, run_id):
    children = [await family_of(runtime, row.id) for row in await runtime.runs(parent_id=run_id)]
    return [run_id, *(member for child in children for member in child)]


async def seq_of(runtime, run_id, kind, number=0):
    return [event.seq for event in await events_of(runtime, run_id) if event.type == kind][number]
