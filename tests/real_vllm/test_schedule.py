"""Our simulator beside vLLM's own scheduler, on the same traces and with the same step costs."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from gpucast_data.readers.traces.prefixes import Prefixes, unshared
from gpucast_data.workloads.llm_inference import TrafficShape
from gpucast_models.workloads.llm_serving.simulator.drawn_traffic import arriving
from gpucast_models.workloads.llm_serving.simulator.ledger import Ledger, SchedulingRules
from gpucast_models.workloads.llm_serving.simulator.simulation import ReplicaPool, Simulation

pytestmark = pytest.mark.slow

MODEL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32768}
# No turn comes before the last one's answer, which is a part of its prompt.
TURN_GAP_S = 12
SHAPES = [
    TrafficShape(length_cv=0.8),
    TrafficShape(),
    TrafficShape(length_cv=0.5, system_prompt_tokens=210, system_prompts=12),
    TrafficShape(length_cv=0.5, turns=3, turn_gap_s=TURN_GAP_S),
    TrafficShape(length_cv=0.5, turns=2, turn_gap_s=TURN_GAP_S, system_prompt_tokens=160, system_prompts=2),
    TrafficShape(length_cv=0.3, samples=4),
]
# The cache's blocks, and how many requests come in a burst.
STRAINS = [(5000, 1), (600, 20), (300, 1), (220, 8)]
CASES = range(len(SHAPES) * len(STRAINS))
# Some are run again with layers that keep a window. Those with many system prompts, or whose cache thrashes,
# would not agree: docs/llm-serving.md has the reasons among its limits.
WINDOWS, WINDOWED_CASES = [128] * 2, (3, 4, 9, 11, 12)


class Linear(NamedTuple):
    step_s: float = 0.012
    token_s: float = 6e-5
    prefill_read_s: float = 1e-8
    decode_read_s: float = 4e-7

    def step(self, prefill_tokens, prefill_context, batch, context):
        reading_s = (
            self.prefill_read_s * prefill_tokens * prefill_context + self.decode_read_s * batch * context
        )
        return self.step_s + self.token_s * (prefill_tokens + batch) + reading_s, 1.0


def case_of(seed, windows=()):
    shape, (blocks, burst) = SHAPES[seed % len(SHAPES)], STRAINS[seed // len(SHAPES)]
    requests = arriving(
        shape, 300, 90 - 20 * (shape.turns > 1), 8 / shape.samples, 160 * shape.turns // shape.samples, seed
    )
    prefixes = requests.prefixes or unshared(len(requests))
    if shape.samples > 1:
        prefixes = prefixes.with_prompts(requests.input_tokens)
    each = np.repeat(np.arange(len(requests)), shape.samples)
    columns = {
        "arrival_s": requests.arrival_s[each[np.arange(len(each)) // burst * burst]],
        "input_tokens": requests.input_tokens[each],
        "output_tokens": np.maximum(requests.output_tokens[each], 2),
        **vars(prefixes.take(each)),
    }
    rules = {
        "cache_blocks": blocks * (1 + len(windows)),
        "max_batch": (256, 12, 64, 32, 128)[seed % 5],
        "step_tokens": 256 << seed % 4,
    }
    settings = {"rules": rules, "costs": Linear(), "windows": windows}
    return {name: column.tolist() for name, column in columns.items()} | settings


def ours(case):
    columns = {
        name: case[name] for name in ("input_tokens", "output_tokens", "leaves", "parents", "end_tokens")
    }
    if case["windows"]:
        prefixes = Prefixes(*(np.array(case[name], int) for name in ("leaves", "parents", "end_tokens")))
        columns["end_tokens"] = prefixes.without_outputs(case["input_tokens"]).end_tokens.tolist()
    count, window_blocks = len(case["leaves"]), sum(size // 16 + 1 for size in case["windows"])
    ledger = Ledger(**columns, given_tokens=[0] * count, fixed_blocks=[window_blocks] * count)
    Simulation([ReplicaPool(SchedulingRules(**case["rules"]), ledger, Linear())], case["arrival_s"]).run()
    return np.transpose([ledger.first_token_s, ledger.finish_s, ledger.preemptions])


@pytest.fixture(scope="module")
def theirs(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedule")
    (folder / "config.json").write_text(json.dumps(MODEL))
    every = [*map(case_of, CASES), *(case_of(seed, WINDOWS) for seed in WINDOWED_CASES)]
    (cases := folder / "cases.json").write_text(json.dumps(every))
    script, out = Path(__file__).with_name("schedule.py"), folder / "served.json"
    subprocess.run(
        [program("with-vllm"), sys.executable, script, folder, cases, out], check=True, timeout=900
    )
    return [np.array(served) for served in json.loads(out.read_text())]


def percentiles(case, served):
    first_s, finish_s, _ = served.T
    tpot_s = (finish_s - first_s) / (np.array(case["output_tokens"]) - 1)
    return np.percentile([first_s - case["arrival_s"], tpot_s], (50, 95, 99), axis=1)


@pytest.mark.parametrize("seed", CASES)
def test_latencies_and_preemptions_are_vllms(theirs, seed):
    case = case_of(seed)
    own, real = ours(case), theirs[seed]
    assert percentiles(case, own) == pytest.approx(percentiles(case, real), rel=0.03)
    assert own[:, 2].sum() == pytest.approx(real[:, 2].sum(), rel=0.1)


def test_windowed_layers_take_as_much_of_the_cache_as_in_vllm(theirs):
    for seed, real in zip(WINDOWED_CASES, theirs[len(CASES) :], strict=True):
        case = case_of(seed, WINDOWS)
        assert percentiles(case, ours(case)) == pytest.approx(percentiles(case, real), rel=0.08)


def test_the_traces_overflow_the_cache(theirs):
    preemptions = np.array([served[:, 2].sum() for served in theirs])
    assert (preemptions >= 10).sum() >= 8
    assert (preemptions == 0).sum() >= 4
