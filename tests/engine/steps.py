"""A tool step, and the tool that it calls."""

from callboard import Step, ToolError, tool


def step(id, tool="work", after=(), **fields):
    fields.setdefault("input", {"name": id})
    return Step(id=id, type="tool", tool=tool, dependencies=list(after), **fields)


def worker(failing=(), **options):
    """A tool that logs each name, and fails once for each time that the name is in `failing`."""
    log, failing = [], list(failing)

    async def work(name: str, value: object = None):
        log.append(name)
        if name in failing:
            failing.remove(name)
            raise ToolError(f"{name} broke")
        return {"name": name, "value": value, "rows": [] if name == "empty" else [1, 2]}

    return tool(work, **options), log
