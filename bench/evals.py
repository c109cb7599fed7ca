"""How long `callboard eval` takes for 1,000 scripted cases, from the start of its process to the end.

Each case makes two model calls and two parallel tool calls, has five assertions, and is stored in a SQLite file.
In the second set, one of the two tools has side effects, and a stub answers it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab import options, verdict

TARGET_SECONDS = 5
APP = """
from callboard import Agent, tool
from callboard.testing import ScriptedModel, call

@tool(idempotent=True)
async def double(n: int) -> int:
    return 2 * n

@tool(idempotent={idempotent})
async def note(n: int) -> str:
    return "noted"

def ask(request):
    return [call(name, n=int(request.messages[0].content)) for name in ("double", "note")]

agent = Agent("sums", ScriptedModel(ask, lambda request: request.messages[-2].content), tools=[double, note])
"""
CASE = """\
- name: case {n}
  tags: [group-{group}]
  input: {n}
  stubs: {stubs}
  expect:
    equals: {doubled}
    tools: [double, note]
    calls: {{tool: double, arguments: {{n: {n}}}}}
    max_duplicates: 0
    max_steps: 2
"""


def measure(count: int, stubbed: bool) -> float:
    stubs = "{note: {result: noted}}" if stubbed else "{}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.py").write_text(APP.format(idempotent=not stubbed))
        cases = (CASE.format(n=n, doubled=2 * n, group=n % 5, stubs=stubs) for n in range(count))
        (folder / "cases.yaml").write_text("".join(cases))
        command = [sys.executable, "-m", "callboard", "eval", ".", "--json", "report.json", "--store", "runs.db"]
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
        assert json.loads((folder / "report.json").read_bytes())["passed"] == count
    return seconds


def main() -> None:
    count, repetitions = (50, 1) if options(__doc__).parse_args().small else (1000, 3)
    for stubbed in (False, True):
        seconds = statistics.median(measure(count, stubbed) for _ in range(repetitions))
        figure = f"{count} scripted cases{', each with a stub,' * stubbed} in {seconds:.2f} s"
        verdict(figure, f"under {TARGET_SECONDS} s for 1,000", seconds < TARGET_SECONDS)


if __name__ == "__main__":
    main()
