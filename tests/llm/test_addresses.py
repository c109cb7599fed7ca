"""Addresses, keys, proxies and certificates. A provider's own address is only ever given to a mock client."""

import asyncio
import base64
import json
import logging
import shutil
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from callboard import CallboardError, Model
from tests.llm.llama import free_port, require
from tests.llm.wire import PROTOCOLS, hang, mocked, raw, run_once, say, serve

KEY = "sk-0123456789abcdefghij"
HOMES = {
    "openai": ("OPENAI", "https://api.openai.com/v1/chat/completions", "authorization"),
    "openai-responses": ("OPENAI", "https://api.openai.com/v1/responses", "authorization"),
    "anthropic": ("ANTHROPIC", "https://api.anthropic.com/v1/messages", "x-api-key"),
    "gemini": ("GEMINI", "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent", "x-goog-api-key"),
    "deepseek": ("DEEPSEEK", "https://api.deepseek.com/v1/chat/completions", "authorization"),
    "groq": ("GROQ", "https://api.groq.com/openai/v1/chat/completions", "authorization"),
    "mistral": ("MISTRAL", "https://api.mistral.ai/v1/chat/completions", "authorization"),
    "openrouter": ("OPENROUTER", "https://openrouter.ai/api/v1/chat/completions", "authorization"),
    "qwen": ("DASHSCOPE", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions", "authorization"),
    "vllm": ("VLLM", "http://localhost:8000/v1/chat/completions", "authorization"),
}


@pytest.fixture
def every_key(monkeypatch):
    for vendor in [*(home[0] for home in HOMES.values()), "AZURE_OPENAI"]:
        monkeypatch.setenv(f"{vendor}_API_KEY", f"key-of-{vendor}\n")


def keys_in(seen):
    return {name: value.removeprefix("Bearer ") for name, value in seen.headers.items() if "key-of" in value}


@pytest.mark.parametrize("prefix", HOMES)
async def test_each_provider_gets_its_own_key_at_its_own_address(every_key, prefix):
    vendor, url, header = HOMES[prefix]
    client, seen = mocked()
    assert (await run_once(Model(f"{prefix}:m", http_client=client))).result.output == "done"
    assert (seen[0].path, keys_in(seen[0])) == (url, {header: f"key-of-{vendor}"})
    assert not client.is_closed


@pytest.mark.parametrize("prefix", [*PROTOCOLS, "deepseek", "ollama"])
async def test_another_address_gets_no_key_from_the_environment(every_key, server, prefix):
    server.answers = [raw("who are you?", 401)]
    result = (await run_once(server.model(prefix))).result
    assert keys_in(server.seen[0]) == {}
    assert "api_key=" in result.error


@pytest.mark.parametrize(
    ("base_url", "keys"),
    [
        ("https://api.deepseek.com", {"authorization": "key-of-DEEPSEEK"}),
        ("https://API.openai.com:443/v1/", {"authorization": "key-of-OPENAI"}),
        ("http://api.openai.com/v1", {}),
        ("https://api.openai.com.example/v1", {}),
        ("https://api.openai.com@host.example/v1", {}),
    ],
)
async def test_the_address_decides_whose_key_is_sent(every_key, base_url, keys):
    client, seen = mocked()
    await run_once(Model("openai:m", base_url=base_url, http_client=client))
    assert keys_in(seen[0]) == keys


async def test_an_address_from_the_environment_goes_with_its_key(every_key, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
    for model in (Model("openai:m"), Model("anthropic:m"), server.model("azure")):
        await run_once(model)
    assert [(seen.path, keys_in(seen)) for seen in server.seen] == [
        ("/v1/chat/completions", {"authorization": "key-of-OPENAI"}),
        ("/v1/messages", {"x-api-key": "key-of-ANTHROPIC"}),
        ("/v1/chat/completions", {"api-key": "key-of-AZURE_OPENAI"}),
    ]


async def test_a_missing_key_is_one_line_that_names_the_variable(server, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", server.url)  # so that even a wrong attempt stays on loopback
    result = (await run_once("anthropic:m")).result
    assert result.error == "bad_key: anthropic:m needs an API key: set ANTHROPIC_API_KEY, or pass api_key= to Model"
    assert not server.seen


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("status", [200, 401, 500])
async def test_credentials_that_a_server_echoes_go_nowhere(server, caplog, status, own_client):
    caplog.set_level(logging.DEBUG)
    secrets = [KEY, "header-secret-123", "query-secret-456", "password-secret-789"]

    async def echo(request, seen):
        text = f"{seen.path} {seen.headers} {secrets[3]} sk-01234***ghij"
        return await raw({"error": {"message": text}}, status, retry_after="0")(request, seen)

    server.answers = [echo] * 2
    model = server.model(
        base_url=server.url.replace("//", f"//me:{secrets[3]}@") + f"?sig={secrets[2]}",
        api_key=KEY,
        extra_headers={"X-Tenant": secrets[1]},
        http_client=httpx.AsyncClient() if own_client else None,
        retries=1,
    )
    outcome = await run_once(model)
    assert server.seen[0].path == f"/v1/chat/completions?sig={secrets[2]}"
    assert server.seen[0].headers["x-tenant"] == secrets[1]
    assert "[redacted]" in outcome.result.error
    everything = f"{outcome} {outcome.result.error} {caplog.text} {model!r}"
    assert [secret for secret in [*secrets, "sk-01234"] if secret in everything] == []


@pytest.mark.parametrize("prefix", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_key_is_cut_out_of_a_reply_but_a_placeholder_is_not(server, prefix, stream):
    server.answers = [say(f"I saw {KEY}."), say("I run on ollama.")]
    assert (await run_once(server.model(prefix, api_key=KEY), stream=stream)).result.output == "I saw [redacted]."
    assert (await run_once(server.model(prefix, api_key="ollama"))).result.output == "I run on ollama."


async def test_a_password_in_the_address_becomes_basic_authentication(server):
    await run_once(server.model(base_url=server.url.replace("//", "//me:p%40ss@")))
    assert server.seen[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


async def test_a_key_cannot_add_a_header(server):
    result = (await run_once(server.model(api_key=f"{KEY}\r\nx-other: 1"))).result
    assert result.error_code == "bad_key" and KEY not in result.error and not server.seen


async def test_the_models_timeout_bounds_a_users_client(server):
    server.answers = [hang()]
    async with httpx.AsyncClient(headers={"x-mine": "1"}, params={"p": "1"}, timeout=0.01) as client:
        result = (await run_once(server.model("gemini", http_client=client, timeout=0.3), stream=True)).result
    assert "0.3 s of silence" in result.error
    assert server.seen[0].headers["x-mine"] == "1"
    assert sorted(urlsplit(server.seen[0].path).query.split("&")) == ["alt=sse", "p=1"]


@pytest.fixture
async def secure(tmp_path):
    require(shutil.which("openssl"), "openssl is missing")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *subject], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with serve(context) as running:
        yield running


async def test_a_certificate_must_be_trusted(secure, tmp_path, monkeypatch):
    refused = (await run_once(secure.model(retries=3))).result.error
    assert "SSL_CERT_FILE" in refused and "attempts" not in refused
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert (await run_once(secure.model())).result.output == "done"


async def test_https_goes_through_the_proxy_unless_exempt(secure, tmp_path, monkeypatch):
    greetings = []

    async def pipe(source, sink):
        while data := await source.read(65536):
            sink.write(data)
        sink.close()

    async def tunnel(reader, writer):
        greetings.append((await reader.readuntil(b"\r\n\r\n")).decode())
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", urlsplit(secure.url).port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, their_writer), pipe(their_reader, writer), return_exceptions=True)

    port = free_port()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
    async with await asyncio.start_server(tunnel, "127.0.0.1", port):
        assert (await run_once(secure.model(api_key=KEY))).result.output == "done"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await run_once(secure.model())).result.output == "done"
    assert len(greetings) == 1
    assert greetings[0].startswith("CONNECT 127.0.0.1") and KEY not in greetings[0]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gpt-5", {}, "prefix:name"),
        ("openai:", {}, "prefix:name"),
        ("openai:m", {"base_url": f"localhost:8000/?key={KEY}"}, "base_url"),
        ("openai:m", {"timeout": None}, "timeout"),
        ("openai:m", {"api_key": KEY.encode()}, "api_key"),
        ("openai:m", {"rpm": 0}, "rpm"),
        ("openai:m", {"tpm": float("nan")}, "tpm"),
        ("openai:m", {"retries": -1}, "retries"),
        ("openai:m", {"max_concurrency": 1.5}, "max_concurrency"),
    ],
)
def test_a_bad_setting_is_named(name, settings, named):
    with pytest.raises(CallboardError, match=named) as raised:
        Model(name, **settings)
    assert KEY not in str(raised.value)


def test_a_local_model_pays_for_no_heavy_import():
    program = """
import asyncio, json, sys
from callboard import Agent, LocalModel, Runtime
from callboard_protocol.chat import Reply

class Echo(LocalModel):
    async def complete(self, request, emit):
        return Reply(text="hi")

async def main():
    async with Runtime([Agent("a", model=Echo("x:y")), Agent("b", model="openai:m")], store=":memory:") as runtime:
        assert (await runtime.run("a", "hi")).output == "hi"

asyncio.run(main())
print(json.dumps(list(sys.modules)))
"""
    modules = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert not {"httpx", "aiohttp", "genai_prices"} & set(modules)
