"""A wrapper around the LLM adapter that answers a repeated request from memory."""

import asyncio
import hashlib
from collections import OrderedDict

from callboard import Agent, Runtime, Usage, Wrapper, handles
from callboard.testing import ScriptedModel
from callboard_protocol.chat import Reply
from callboard_protocol.messages.llm import Complete


class CachingLLM(Wrapper):
    role = "llm"

    def __init__(self, size: int = 1000) -> None:
        self.size = size
        self.replies: OrderedDict[bytes, Reply] = OrderedDict()

    @handles
    async def complete(self, request: Complete) -> Reply:
        if request.stream:  # its readers expect tokens
            return await self.inner(request)
        seen_by_the_model = request.model_dump_json(exclude={"run_id", "session_id", "step", "seq"})
        key = hashlib.sha256(seen_by_the_model.encode()).digest()
        if key in self.replies:
            self.replies.move_to_end(key)
            return self.replies[key].model_copy(update={"usage": Usage(cost=0)})
        reply = await self.inner(request)
        if reply.finish in ("stop", "tool_calls") and (reply.text or reply.calls):
            self.replies[key] = reply
            if len(self.replies) > self.size:
                self.replies.popitem(last=False)
        return reply


async def main() -> None:
    model = ScriptedModel("Paris.")
    agent = Agent("atlas", model)
    async with Runtime([agent], store=":memory:", actors=[CachingLLM()]) as runtime:
        for _ in range(3):
            print((await runtime.run(agent, "What is the capital of France?")).output)
    print(f"3 runs, {len(model.requests)} model call")


if __name__ == "__main__":
    asyncio.run(main())
