"""Time the planner beside AIConfigurator's search. README.md in this folder gives the method.

python benchmarks/planning_speed.py TRACE [--peer-python PATH]
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from speed import checked_peer, installed_peer

PEER_SEARCH = "cli default --model-path {} --total-gpus 32 --system h200_sxm"
# The peer's defaults for lengths and SLO.
SEARCH = {
    "model": "Qwen/Qwen3-32B-FP8",
    "traffic": {"input_tokens": 4000, "output_tokens": 1000},
    "slo": {"ttft_ms": 2000, "tpot_ms": 30},
    "prices": {"h200-sxm": 3.79},
    "available": {"h200-sxm": 32},
    "serving": {"kv_dtype": ["bf16", "fp8"], "max_batched_tokens": [2048, 8192]},
}
GPUS = {
    "l4": 0.45,
    "a10g": 0.6,
    "l40s": 1,
    "a100-sxm-40gb": 1.3,
    "a100-sxm-80gb": 1.8,
    "h100-sxm": 3,
    "h200-sxm": 3.8,
    "b200-sxm": 6,
}
FLEET = {"model": "meta-llama/Llama-3.1-8B", "slo": {"ttft_ms": 1000, "tpot_ms": 50}, "prices": GPUS}
SPLIT_SEARCH = SEARCH | {"model": "Qwen/Qwen3-235B-A22B-FP8", "serving": {}}
LONG_TRACE_REQUESTS = 2_000_000


def cpu_s(command):
    """Of a whole, cold process, with its answer."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, printed


def planned(kind, plan, folder):
    path = Path(folder, "plan.json")
    path.write_text(json.dumps(plan))
    seconds, printed = cpu_s([sys.executable, "-m", "gpucast", "plan", kind, str(path), "--json"])
    return seconds, json.loads(printed)


def write_long_trace(source, path, faster):
    """The trace again and again, at ``faster`` times its rate."""
    rows = pd.read_csv(source).set_axis(["time_s", "input_tokens", "output_tokens"], axis=1)
    times = pd.to_datetime(rows["time_s"], format="mixed")
    times_s = (times - times.min()).dt.total_seconds()
    copies = range(LONG_TRACE_REQUESTS // len(rows) + 1)
    joined = pd.concat(rows.assign(time_s=(times_s + copy * times_s.max()) / faster) for copy in copies)
    joined[:LONG_TRACE_REQUESTS].to_csv(path, index=False, float_format="%.5f")


def searches(peer, repeats, folder):
    for search in (SEARCH, SPLIT_SEARCH):
        command = [peer, *PEER_SEARCH.format(search["model"]).split()]
        runs = [(cpu_s(command)[0], *planned("search", search, folder)) for _ in range(repeats)]
        theirs, ours = (statistics.median(run[at] for run in runs) for at in (0, 1))
        text = f"{search['model']}: {runs[0][2]['configurations']:,} configurations in {ours:.2f} s"
        yield f"{text}, the peer {theirs:.1f} s: {theirs / ours:.1f} times as fast", theirs >= 10 * ours


def fleets(trace, folder):
    path = Path(folder, "long.csv")
    for faster in (1, 20):
        write_long_trace(trace, path, faster)
        plan = FLEET | {"traffic": {"trace": str(path)}}
        fleet_s, fleet = planned("fleet", plan, folder)
        names = ("gpu", "replicas", "tp", "pp", "dp", "ep")
        pools = [
            {name: pool[name] for name in names} for pool in fleet["pools"] if pool["phase"] != "prefill"
        ]
        for pool in (pool for pool in fleet["pools"] if pool["phase"] == "prefill"):
            pools[0]["prefill"] = {name: pool[name] for name in names}
        replay_s, _ = planned("replay", plan | {"pools": pools}, folder)
        text = (
            f"two million requests at {faster} times the rate: fleet {fleet_s:.1f} s, replay {replay_s:.1f} s"
        )
        yield f"{text}: {fleet_s / replay_s:.1f} replays", fleet_s <= 3 * replay_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Azure's one-hour conversation trace")
    parser.add_argument("--peer-python", help="a Python that has the peer (default: install it in .peer)")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    peer = Path(checked_peer(options.peer_python or installed_peer())).with_name("aiconfigurator")
    with tempfile.TemporaryDirectory() as folder:
        results = [*searches(str(peer), options.repeats, folder), *fleets(options.trace, folder)]
    for text, met in results:
        print(f"{text}: {'met' if met else 'MISSED'}")
    sys.exit(not all(met for _, met in results))


if __name__ == "__main__":
    main()
