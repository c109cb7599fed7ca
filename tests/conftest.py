import pytest
from hypothesis import settings

from tests.servers import Postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_configure(config):
    config.addinivalue_line("markers", "databases: the `store` fixture is SQLite, and then PostgreSQL")


def pytest_generate_tests(metafunc):
    if "store" in metafunc.fixturenames and metafunc.definition.get_closest_marker("databases"):
        metafunc.parametrize("store", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    with Postgres("-c", "fsync=off", "-c", "autovacuum=off") as server:
        yield server


@pytest.fixture
def store(request, tmp_path):
    """Where a test's runtimes keep their runs."""
    if getattr(request, "param", "sqlite") == "sqlite":
        yield str(tmp_path / "runs.db")
        return
    server = request.getfixturevalue("postgres")
    url = server.new_database()
    yield url
    server.sql(f"DROP DATABASE {url.rpartition('/')[2]} (FORCE)")
