"""The standard run on one real PostgreSQL server with its default settings: Callboard, LangGraph and DBOS.

100 runs at once, a fresh database each time, repetitions interleaved. Run scripts/servers.sh install first.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from lab import bench_lab, options, peer_lab, verdict
from venvs import python_for

sys.path.append(str(Path(__file__).parents[1]))

from tests.servers import Postgres

PEERS = ("langgraph", "dbos")
SIZE = "SELECT pg_database_size(current_database())"


def measure(lab, server, who, seconds, processes=1):
    url = server.new_database()
    name = f"postgres_peers:{who if who in PEERS else 'throughput'}"
    lab = peer_lab(lab, who) if who in PEERS else lab

    def used():
        time.sleep(0.3)  # a backend's CPU time counts once it has ended
        return sum(psutil.Process(server.process.pid).cpu_times()[:4]) * 1000, int(server.sql(SIZE, url)) / 1000

    before = used()
    with ThreadPoolExecutor() as pool:
        each = list(pool.map(lambda _: lab.measure(name, url=url, seconds=seconds), range(processes)))
    runs = sum(one["runs"] for one in each)
    server_ms, kb = ((after - earlier) / runs for after, earlier in zip(used(), before, strict=True))
    return each[0] | {"runs_per_s": sum(one["runs_per_s"] for one in each), "server_cpu_ms": server_ms, "kb": kb}


def show(who, measurements):
    keys = ("runs_per_s", "p50_ms", "p99_ms", "cpu_ms", "server_cpu_ms", "kb")
    medians = {key: statistics.median(one[key] for one in measurements) for key in keys}
    print(f"{who:24}" + "  ".join(f"{key} {value:,.2f}" for key, value in medians.items()))
    return medians["runs_per_s"]


def main():
    parser = options(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    seconds, repeat = (1, 1) if given.small else (3, 3)
    if "langgraph" in given.peers:
        python_for("langgraph", ["langgraph-checkpoint-postgres", "psycopg[binary,pool]"])
    with bench_lab() as lab, Postgres() as server:
        measured = {who: [] for who in ("callboard", *given.peers)}
        for _ in range(repeat):
            for who, measurements in measured.items():
                measurements.append(measure(lab, server, who, seconds))
        rates = {who: show(who, measurements) for who, measurements in measured.items()}
        show("callboard, 2 processes", [measure(lab, server, "callboard", seconds, processes=2)])
    for peer in given.peers:
        ratio = rates["callboard"] / rates[peer]
        verdict(f"{ratio:.1f}× the runs/s of {peer}", "5×", ratio >= 5)


if __name__ == "__main__":
    main()
