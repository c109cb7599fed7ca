import os

import pytest

from tests.llm.llama import llama, thin_model  # noqa: F401
from tests.llm.wire import serve


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)


@pytest.fixture
async def server():
    async with serve() as running:
        yield running
