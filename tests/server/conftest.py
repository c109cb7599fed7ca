import contextlib
from types import SimpleNamespace

import pytest

from callboard import Runtime
from callboard.server import create_app
from tests.server.site import CALLERS, Client, agents, authenticate, serving


@pytest.fixture
async def open_site(store):
    """Serves agents, with a client for each caller and one for `nobody`."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_site(*extra, runtime=None, **options):
            runtime = Runtime([*agents(), *extra], store=store, **{"grace": 0, **(runtime or {})})
            app = create_app(runtime, **{"authenticate": authenticate, **options})
            url = await stack.enter_async_context(serving(app))
            clients = {name: await stack.enter_async_context(Client(url, name)) for name in CALLERS}
            nobody = await stack.enter_async_context(Client(url))
            return SimpleNamespace(runtime=runtime, url=url, nobody=nobody, **clients)

        yield open_site


@pytest.fixture
async def site(open_site):
    return await open_site()
