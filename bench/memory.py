"""Keyword recall among 100,000 memories on a SQLite file, when they are one user's and when they are 1,000 users'.

Words follow Zipf's law, so most queries hold a word that thousands of memories have. A fifth is Chinese. Each
query is made from a stored memory, and a hit means that this memory was among the five recalled.
"""

import asyncio
import itertools
import random
import tempfile
import time

from lab import options, verdict

from callboard import Runtime
from callboard.cli.benchmark.harness import percentiles

VOCABULARY = {
    " ": ["".join(letters) for letters in itertools.product("bdfgklmnpr", "aiou", "bdfgklmnpr", "aiou", "bkmpz")],
    "": [chr(0x5000 + n % 2000) + chr(0x5000 + n * 7 % 1999) for n in range(8000)],
}
ZIPF = list(itertools.accumulate(1 / (rank + 3) for rank in range(8000)))


def draw(chance, space, count):
    return chance.choices(VOCABULARY[space], cum_weights=ZIPF, k=count)


async def measure(store, total, users):
    chance = random.Random(1)
    spaces = [" " if chance.random() < 0.8 else "" for _ in range(total)]
    notes = [draw(chance, space, chance.randint(6, 14)) for space in spaces]
    async with Runtime(store=store, worker=False) as runtime:
        memory, began = runtime.memory, time.perf_counter()
        for start in range(0, total, 500):
            batch = range(start, start + 500)
            await asyncio.gather(
                *(memory.remember(spaces[n].join(notes[n]), user_id=n % users, id=str(n)) for n in batch)
            )
        print(f"{users} user(s): {total / (time.perf_counter() - began):,.0f} memories written a second")
        for label, padding in (("4 words", 0), ("4 words among 30", 26)):
            durations, hits = [], 0
            for n in chance.sample(range(total), 500):
                query = spaces[n].join(chance.sample(notes[n], 4) + draw(chance, spaces[n], padding))
                began = time.perf_counter()
                found = await memory.recall(query, user_id=n % users)
                durations.append(time.perf_counter() - began)
                assert all(int(one.id) % users == n % users for one in found)
                hits += str(n) in [one.id for one in found]
            p50, p99 = percentiles(durations).values()
            figure = f"{label}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, {hits / len(durations):.0%} hits"
            verdict(figure, "p99 under 10 ms", p99 < 10)
        began = time.perf_counter()
        await runtime.erase(user_id=0)
        print(f"erasing one user: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    total = 2000 if options(__doc__).parse_args().small else 100_000
    for users in (1, 1000):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(f"{folder}/runs.db", total, users))
