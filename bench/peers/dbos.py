"""DBOS has no agent loop, so this is the bare one, with each model call and each tool call a step."""

import contextlib

import sqlalchemy
from benchmark.workload import lookup
from dbos import DBOS

from . import openai_client
from .bare import TOOLS, loop


@contextlib.asynccontextmanager
async def agent(setup):
    client = openai_client(setup.url)

    @DBOS.step()
    async def complete(messages):
        completion = await client.chat.completions.create(model="bench", messages=messages, tools=TOOLS)
        return completion.choices[0].message.to_dict()

    step = DBOS.step()(lookup)

    @DBOS.workflow()
    async def run(task):
        return await loop(task, complete, step)

    url = f"sqlite:///{setup.store}"
    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0, pool_timeout=600)
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        connection.exec_driver_sql("PRAGMA synchronous = FULL")
    DBOS(config={"name": "bench", "system_database_url": url, "system_database_engine": engine, "log_level": "ERROR"})
    DBOS.launch()
    yield run
