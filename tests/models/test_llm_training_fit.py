"""Learning training's overheads, and calibrating them. Runs here are simulated, and score nothing."""

import csv
from pathlib import Path

import pytest

from gpucast_data.readers.measurements import Measured
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_models.bundle.storage import SHIPPED, load_bundle, save_bundle
from gpucast_models.learning.calibrate import calibrate
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_training.fit import fit

DATASETS = Path(__file__).parents[3] / "shared/datasets"
QUERY = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpu": "h100-sxm", "gpus": 8, "zero": 3}
LENGTHS = (2048, 4096, 8192)


@pytest.fixture(scope="module")
def predictor():
    return Predictor(load_bundle(SHIPPED))


def step_ms(predictor, seq_len=3000, **changes):
    return predictor.predict(QUERY | {"seq_len": seq_len} | changes)["runtime_ms"]["value"]


def with_parts(predictor, parts):
    return Predictor(predictor.bundle.with_parts(parts))


def calibrated(predictor, runs):
    return calibrate(predictor.bundle, Measured(runs=runs))


def write_runs(folder, predictor, slowdowns):
    """A table in the public layout, where each model is slower than predicted by its own factor."""
    blank = dict.fromkeys(
        ("layers", "peak_memory_gib", "note", "activation_checkpointing", "micro_batch"), ""
    )
    same = {"source": "llm-foundry", "gpu": "h100_sxm", "gpus": 8, "global_batch": 8, "zero_stage": 3}
    same |= dict.fromkeys(("tp", "pp", "cp", "ep"), 1) | {"dtype": "bf16"}
    rows = [
        blank
        | same
        | {"model": model, "seq_len": n, "step_time_s": by * step_ms(predictor, n, model=model) / 1e3}
        for model, by in slowdowns.items()
        for n in LENGTHS
    ]
    rows.append(rows[0] | {"model": "lab/unknown"})
    with (folder / "training.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def test_fitting_learns_from_the_runs_and_counts_those_it_cannot_answer(predictor, tmp_path):
    assert fit([tmp_path], predictor) is None
    write_runs(tmp_path, predictor, dict.fromkeys(("Qwen3-1.7B", "Qwen3-14B", "Llama-3.1-8B", "phi-4"), 1.2))
    part = fit([tmp_path], predictor)
    refitted = with_parts(predictor, {"llm_training": part})
    assert step_ms(refitted) == pytest.approx(1.2 * step_ms(predictor), rel=0.06)
    (score,) = part.scores["runtime_ms"]
    assert (score["rows"], score["answered"], score["groups"]) == (13, 12, 4)


def test_a_group_is_scored_without_its_own_runs(predictor, tmp_path):
    write_runs(tmp_path, predictor, {"Qwen3-1.7B": 1, "Qwen3-14B": 1.6})
    assert fit([tmp_path], predictor).scores["runtime_ms"][0]["median"] > 0.25


def test_the_shipped_scores_meet_their_targets(predictor):
    scores = predictor.bundle.parts["llm_training"].scores
    time, memory = ({row["source"]: row for row in scores[name]} for name in ("runtime_ms", "memory_bytes"))
    assert time["llm-foundry"]["median"] <= 0.06
    assert time["megatron-bridge"]["median"] <= 0.15
    assert time["ultrascale"]["median"] <= 0.18
    assert time["fms-acceleration"]["median"] <= 0.08
    assert scores["fits"]["fms-acceleration"] >= 0.95
    assert memory["ultrascale"]["median"] <= 0.08
    assert all(row["answered"] == row["rows"] for row in time.values())


@pytest.mark.slow
@pytest.mark.skipif(not DATASETS.is_dir(), reason="needs ../shared/datasets")
def test_the_shipped_scores_are_those_of_todays_code(predictor):
    shipped, fresh = predictor.bundle.parts["llm_training"].scores, fit([DATASETS], predictor).scores
    for reading in ("runtime_ms", "memory_bytes"):
        medians = [[row["median"] for row in scores[reading]] for scores in (shipped, fresh)]
        assert medians[1] == pytest.approx(medians[0], abs=0.01)


def test_three_runs_correct_their_model_and_nudge_its_neighbours(predictor, tmp_path):
    runs = [Run(QUERY | {"seq_len": n}, {"runtime_ms": 1.5 * step_ms(predictor, n)}) for n in LENGTHS]
    bundle, result = calibrated(predictor, runs)
    mine = Predictor(save_bundle(bundle, tmp_path / "mine"))
    assert step_ms(mine) == pytest.approx(1.5 * step_ms(predictor), rel=0.02)
    assert mine.predict(runs[0].query)["basis"]["runtime"] == "calibrated"
    assert 1.1 < step_ms(mine, model="phi-4") / step_ms(predictor, model="phi-4") < 1.4
    assert step_ms(mine, gpu="b200") == step_ms(predictor, gpu="b200")
    (improvement,) = result.improvements
    assert (improvement.runs, improvement.before) == (3, pytest.approx(1 / 3))
    assert 0 < improvement.after < 0.04
    assert step_ms(Predictor(calibrated(mine, runs)[0])) == pytest.approx(step_ms(mine))


def test_throughput_memory_and_power_calibrate_too(predictor):
    query = QUERY | {"seq_len": 4096}
    before = predictor.predict(query)
    readings = {name: 0.8 * before[name]["value"] for name in ("tokens_per_s", "memory_bytes", "power_w")}
    bundle, result = calibrated(predictor, [Run(query, readings)])
    after = Predictor(bundle).predict(query)
    assert {name: after[name]["value"] for name in readings} == pytest.approx(readings, rel=0.03)
    assert after["memory_breakdown"]["weights"] == before["memory_breakdown"]["weights"]
    assert [improvement.after for improvement in result.improvements] == [None] * 3


def test_a_step_in_seconds_is_not_taken_for_milliseconds(predictor):
    with pytest.raises(InputError, match=r"runs\.csv, line 2: .*unit"):
        calibrated(predictor, [Run(QUERY | {"seq_len": 4096}, {"runtime_ms": 0.5}, "runs.csv, line 2")])
