"""The part of postgres.py that runs in each entrant's own interpreter."""

import contextlib
import time

from benchmark.harness import keep_busy, percentiles
from benchmark.workload import lookup

POOL = 20


async def throughput(setup, url, seconds):
    setup.store = url
    async with setup.runs() as run:
        await keep_busy(run, 10, 0)
        cpu = time.process_time()
        durations, elapsed = await keep_busy(run, setup.at_once, seconds)
        cpu_ms = (time.process_time() - cpu) / len(durations) * 1000
        runs = len(durations)
        return {"runs": runs + 10, "runs_per_s": runs / elapsed, "cpu_ms": cpu_ms, **percentiles(durations)}


async def langgraph(setup, url, seconds):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from peers import langgraph

    @contextlib.asynccontextmanager
    async def saver_for(store):
        async with AsyncPostgresSaver.from_conn_string(store, pipeline=False) as saver:
            await saver.setup()
        async with AsyncPostgresSaver.from_conn_string(store, pipeline=True) as saver:
            yield saver

    langgraph.saver_for = saver_for
    return await throughput(setup, url, seconds)


async def dbos(setup, url, seconds):
    setup.subject = __name__
    return await throughput(setup, url, seconds)


@contextlib.asynccontextmanager
async def agent(setup):
    """DBOS as in peers/dbos.py, with a pool of connections."""
    from dbos import DBOS
    from peers import openai_client
    from peers.bare import TOOLS, loop

    client, step = openai_client(setup.url), DBOS.step()(lookup)

    @DBOS.step()
    async def complete(messages):
        completion = await client.chat.completions.create(model="bench", messages=messages, tools=TOOLS)
        return completion.choices[0].message.to_dict()

    @DBOS.workflow()
    async def run(task):
        return await loop(task, complete, step)

    DBOS(config={"name": "bench", "system_database_url": setup.store, "sys_db_pool_size": POOL, "log_level": "ERROR"})
    DBOS.launch()
    yield run
