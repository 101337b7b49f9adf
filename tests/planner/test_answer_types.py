"""Real answers have the keys that their types declare, and no others. ``plan`` checks each that it gives."""

import json
from functools import partial
from pathlib import Path
from typing import NotRequired, get_args, get_origin, get_overloads, get_type_hints

import jsonschema
import pytest

import gpucast
from gpucast_planner.answers import plans, rankings, tables
from gpucast_planner.export.tables import tables_of
from gpucast_planner.plans.kinds import KINDS, answer_plan
from gpucast_planner.ranking.comparison import compare_gpus
from gpucast_planner.ranking.sizer import size_many

GEMM = {"op": "gemm", "m": 4096, "n": 4096, "k": 4096}
SERVING = {"op": "llm_inference", "model": "Qwen/Qwen3-8B", "input_tokens": 500, "output_tokens": 50}
TRAINING = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpus": 8, "seq_len": 2048, "zero": 3}
LIGHT = {
    "traffic": {"rate_rps": 1, "input_tokens": 200, "output_tokens": 10},
    "prices": {"l40s": 1},
    "pools": [{"gpu": "l40s", "replicas": 2}],
    "power": {"extra": 0.5},
    "buy": {"servers": {"l40s": {"usd": 90_000}}, "quarters": 2},
    "compute": {"flops": 1e22},
    "sweep": {"slo.tpot_ms": [50, 0.01]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_plan_has_the_tables_that_type_checkers_see(plan, kind):
    (declared,) = [
        hints["return"]
        for hints in (get_type_hints(one, localns={"tables": tables}) for one in get_overloads(gpucast.plan))
        if get_args(hints["kind"]) == (kind,)
    ]
    optional = {name for name, hint in declared.__annotations__.items() if get_origin(hint) is NotRequired}
    found = tables_of(plan(kind, **LIGHT))
    assert declared.__annotations__.keys() - optional <= found.keys() <= declared.__annotations__.keys()


def test_measured_throughputs_have_their_own_type_and_a_stray_key_is_noticed(predictor, check_type):
    path = Path(__file__).parents[2] / "examples" / "measured-throughputs.json"
    answer = answer_plan("fleet", json.loads(path.read_text()), predictor)
    check_type(answer, plans.MeasuredFleetPlan)
    answer["pools"][0]["colour"] = "red"
    with pytest.raises(jsonschema.ValidationError):
        check_type(answer, plans.MeasuredFleetPlan)


@pytest.mark.parametrize("workload", [GEMM, SERVING, TRAINING], ids=lambda workload: workload["op"])
def test_rankings_comparisons_and_slurm_requests(workload, predictor, check_type, cli):
    shared = {"gpu": "l40s", "shared_by": 2}
    ranking = gpucast.rank(workload, ["h100", "a30", "t4", "h1000", shared], objective="cost")
    check_type(ranking, rankings.Ranking)
    assert ranking["ranking"] and ranking["dropped"]

    body = {"workload": workload, "candidates": ["h100", "a30", "p4"]}
    for entry in compare_gpus(body, predictor.prices, predictor.predict_many, partial(size_many, predictor)):
        answer = entry["answer"]
        kind = rankings.ComparedGpu if "error" in answer else rankings.PredictedGpu
        # An op's own fields are checked with its own type.
        common = {key: answer[key] for key in answer if key in ("error", *rankings.Answer.__annotations__)}
        check_type(entry | {"answer": common}, kind)

    (request,) = cli("slurm", json.dumps(workload), "--gpu", "h100", "--json").json_lines
    check_type(request, rankings.SlurmRequest)


def test_a_compared_variant(cli):
    ((entry,),) = cli("compare", "Qwen/Qwen3-8B", "--gpu", "h100", "--json").json_lines
    assert entry.keys() == rankings.ComparedVariant.__annotations__.keys()
