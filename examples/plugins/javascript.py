"""An agent whose tools run under Node, from tools.mjs."""

import asyncio
from pathlib import Path

from callboard import Agent, Runtime, Subprocess
from callboard.testing import ScriptedModel, call


async def main() -> None:
    model = ScriptedModel(call("count_words", text="to be or not to be"), lambda request: request.messages[-1].content)
    agent = Agent("editor", model)
    tools = Subprocess(["node", Path(__file__).with_name("tools.mjs")], role="toolset")
    async with Runtime([agent], store=":memory:", actors=[tools]) as runtime:
        print((await runtime.run(agent, "How long is the line?")).output)


if __name__ == "__main__":
    asyncio.run(main())
