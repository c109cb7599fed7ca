"""Durable plans: how near their critical path they end, what a step costs, and the same graph in LangGraph."""

import asyncio
import random
import statistics

from lab import bench_lab, options, peer_lab, verdict

from callboard import Agent, Plan, Runtime, Step
from callboard.cli.benchmark.measures import step_rate

WIDTH = 10


def layers(count):
    """Each step's dependencies: two in the layer before. One last step depends on the last layer."""
    graph = {f"s{n}": [] for n in range(WIDTH)}
    for n in range(WIDTH, count):
        graph[f"s{n}"] = [f"s{n - WIDTH}", f"s{n - n % WIDTH - WIDTH + (n + 1) % WIDTH}"]
    return graph | {"last": list(graph)[-WIDTH:]}


def longest(graph, weights):
    ends = {}
    for name, dependencies in graph.items():
        ends[name] = weights[name] + max((ends[other] for other in dependencies), default=0)
    return ends["last"]


async def deepen(depths: list[int], seconds: float) -> int:
    """One more than the deepest dependency."""
    if seconds:
        await asyncio.sleep(seconds)
    return max(depths, default=0) + 1


async def run_graph(setup, graph, depth, seconds, delays=None):
    steps = []
    for name, dependencies in graph.items():
        arguments = {"depths": [{"$ref": other} for other in dependencies], "seconds": delays[name] if delays else 0}
        steps.append(Step(id=name, type="tool", tool="deepen", dependencies=dependencies, input=arguments))
    agent = Agent("graph", tools=[deepen], planner=Plan(steps=steps))
    async with Runtime([agent], store=setup.store) as runtime:

        async def run():
            assert (await runtime.run(agent, "go")).output == depth

        return await step_rate(run, len(graph), seconds)


def measure(lab, name, count, seconds, **more):
    graph = layers(count)
    return lab.measure(name, graph=graph, depth=longest(graph, dict.fromkeys(graph, 1)), seconds=seconds, **more)


def main():
    small = options(__doc__).parse_args().small
    few, many, seconds, repeat = (20, 200, 0, 1) if small else (100, 1000, 2, 3)
    with bench_lab() as lab:
        chance = random.Random(0)
        delays = {name: chance.choice((0.01, 0.02, 0.05, 0.3)) for name in layers(few)}
        ideal = longest(layers(few), delays)
        took = measure(lab, "plans:run_graph", few, 0, delays=delays)["seconds"]
        verdict(
            f"uneven steps end in {took:.3f} s; the critical path is {ideal:.3f} s", "10% over", took <= 1.1 * ideal
        )

        peer = peer_lab(lab, "langgraph")
        jobs = [(lab, "plans:run_graph", few), (lab, "plans:run_graph", many), (peer, "peers.langgraph:run_graph", few)]
        rounds = [[measure(*job, seconds) for job in jobs] for _ in range(repeat)]
    ours, large, theirs = (
        {key: statistics.median(got[key] for got in column) for key in ("cpu_us", "steps_per_s")}
        for column in zip(*rounds, strict=True)
    )
    figure = f"a step costs {large['cpu_us']:.0f} µs among {many:,} and {ours['cpu_us']:.0f} µs among {few}"
    verdict(figure, "at most 1.5×", large["cpu_us"] <= 1.5 * ours["cpu_us"])
    ratio = ours["steps_per_s"] / theirs["steps_per_s"]
    verdict(
        f"{ours['steps_per_s']:,.0f} steps/s, {ratio:.1f}× LangGraph's {theirs['steps_per_s']:,.0f}", "5×", ratio >= 5
    )


if __name__ == "__main__":
    main()
