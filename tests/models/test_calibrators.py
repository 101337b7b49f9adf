"""What every workload's calibrator must do. The runs are made up: the shipped answers, times a factor."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from gpucast_data.readers.measurements import Measured
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run
from gpucast_models.bundle.storage import SHIPPED, load_bundle, save_bundle
from gpucast_models.kernels.corrections.stored import Calibration
from gpucast_models.learning.calibrate import calibrate
from gpucast_models.learning.upgrading import up_to_date
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.registry import MEASURED_WORKLOADS
from gpucast_models.workloads.torch.library import load_traces
from gpucast_models.workloads.torch.measured_runs import answer_run

BASE = load_bundle(SHIPPED)
PLAIN = Predictor(BASE)


def serving(concurrency, **fields):
    query = {"op": "llm_inference", "model": "Qwen/Qwen3-8B", "gpu": "h100-sxm", "output_tokens": 200}
    return Run(query | {"input_tokens": 1024, "concurrency": concurrency} | fields, {})


def training(seq_len, **fields):
    query = {"op": "llm_training", "model": "Qwen/Qwen3-8B", "gpu": "h100-sxm", "gpus": 8, "zero": 3}
    return Run(query | {"seq_len": seq_len} | fields, {})


def graph(body, *types):
    arguments = ", ".join(f"%a{at}: {type}" for at, type in enumerate(types))
    text = f"func.func @main({arguments}) -> {types[0]} {{\n %r = {body}\n return %r : {types[0]}\n}}"
    return Run({"op": "mlir", "gpu": "h100-sxm", "text": text}, {})


def product(m):
    a, b = f"tensor<{m}x4096xbf16>", "tensor<4096x4096xbf16>"
    return graph(f"stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0] : ({a}, {b}) -> {a}", a, b)


def network(source, at):
    trace = [*filter(None, load_traces(source).values())][at]
    return Run({"op": "torch", "gpu": "l40"}, {}, shapes=replace(trace, warnings=()).to_json())


@dataclass
class Case:
    reading: str
    runs: list
    near: Run
    far: list


CASES = {
    "llm_inference": lambda: Case(
        "tpot_ms",
        [serving(count) for count in (1, 8, 64)],
        serving(12, input_tokens=1500),
        [
            serving(8, input_tokens=30_000),
            serving(8, speculative_tokens=3, acceptance_rate=0.7, offload_weights_gib=4),
            serving(8, model="Qwen/Qwen3-14B"),
        ],
    ),
    "llm_training": lambda: Case(
        "runtime_ms",
        [training(length) for length in (2048, 4096, 8192)],
        training(3072),
        [
            training(4096, gpus=4096, offload_optimizer=True),
            training(4096, gpus=512),
            training(4096, framework="torchtitan"),
        ],
    ),
    "mlir": lambda: Case(
        "runtime_ms",
        [product(m) for m in (16384, 32768, 131072)],
        product(49152),
        [product(2**27), graph("stablehlo.tanh %a0 : tensor<8192x8192xf32>", "tensor<8192x8192xf32>")],
    ),
    "torch": lambda: Case(
        "runtime_ms",
        [network("timm_training", at) for at in range(1, 11)],
        network("timm_training", 0),
        [network("neusight", 0)],
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


def answer(predictor, run):
    return answer_run(predictor, run) if run.shapes else predictor.predict(run.query)


def measured(runs, factor, reading):
    factors = np.broadcast_to(factor, len(runs))
    return [
        replace(run, readings={reading: by * answer(PLAIN, run)[reading]["value"]})
        for run, by in zip(runs, factors, strict=True)
    ]


def calibrated(runs, base=BASE, **options):
    bundle, report = calibrate(base, Measured(runs=runs), **options)
    return Predictor(bundle), report


def ratio(predictor, run, reading):
    return answer(predictor, run)[reading]["value"] / answer(PLAIN, run)[reading]["value"]


def width(predictor, run, reading):
    estimate = answer(predictor, run)[reading]
    return math.log(estimate["high"] / estimate["low"])


@pytest.fixture(scope="module")
def slower(case):
    return calibrated(measured(case.runs, 1.5, case.reading))


def test_every_calibrator_is_tested():
    assert CASES.keys() == {op for op, spec in MEASURED_WORKLOADS.items() if spec.calibrator}


def test_near_the_runs_answers_are_corrected_and_narrower(case, slower):
    predictor, report = slower
    assert ratio(predictor, case.near, case.reading) == pytest.approx(1.5, rel=0.05)
    assert answer(predictor, case.near)["basis"] == answer(PLAIN, case.near)["basis"] | {
        "runtime": "calibrated"
    }
    assert width(predictor, case.near, case.reading) < 0.8 * width(PLAIN, case.near, case.reading)
    (gain,) = report.improvements
    assert (gain.reading, gain.runs, gain.before) == (
        case.reading,
        len(case.runs),
        pytest.approx(1 / 3, abs=0.01),
    )
    assert 0 < gain.after < gain.before / 2


def test_far_from_the_runs_and_on_other_gpus_nothing_changes(case, slower):
    for run in (*case.far, replace(case.near, query=case.near.query | {"gpu": "h200-sxm"})):
        assert answer(slower[0], run) == answer(PLAIN, run) | {"model_version": "unsaved"}


def test_one_run_that_agrees_narrows_an_interval_by_less_than_three_times(case):
    run = case.runs[1]
    predictor, report = calibrated(measured([run], 1, case.reading))
    assert 1 / 3 < width(predictor, run, case.reading) / width(PLAIN, run, case.reading) < 1
    assert [gain.after for gain in report.improvements] == [None]


def test_repeats_of_a_run_count_as_one(case):
    once, often = (calibrated(measured(case.runs[:1] * count, 1.3, case.reading)) for count in (1, 25))
    assert answer(often[0], case.near)[case.reading] == pytest.approx(
        answer(once[0], case.near)[case.reading]
    )
    assert [gain.after for gain in often[1].improvements] == [None]


def test_runs_that_disagree_give_a_wider_interval(case, slower):
    predictor, _ = calibrated(measured(case.runs, np.resize([1, 2.2], len(case.runs)), case.reading))
    assert width(predictor, case.near, case.reading) > 1.3 * width(slower[0], case.near, case.reading)


def test_no_way_of_calibrating_again_counts_a_run_twice(case, slower, tmp_path):
    runs, stored = measured(case.runs, 1.5, case.reading), save_bundle(slower[0].bundle, tmp_path / "mine")
    in_two_goes = calibrated(runs[1:], calibrated(runs[:1])[0].bundle)
    for predictor, _ in (
        calibrated(runs, stored),
        calibrated([], stored, refit=True),
        in_two_goes,
        (Predictor(stored), None),
    ):
        assert len(Calibration.of(predictor.bundle).runs) == len(runs)
        expected = answer(slower[0], case.near)[case.reading]
        assert answer(predictor, case.near)[case.reading] == pytest.approx(expected, rel=1e-3)


def test_trained_parts_are_left_as_they_are(slower):
    assert all(slower[0].bundle.parts[name] is part for name, part in BASE.parts.items())


def test_power_is_calibrated_apart_from_runtime(case):
    predictor, _ = calibrated(measured(case.runs, 0.8, "power_w"))
    assert ratio(predictor, case.near, "power_w") == pytest.approx(0.8, rel=0.05)
    before, after = (answer(one, case.near) for one in (PLAIN, predictor))
    assert after["basis"] == before["basis"] | {"power": "calibrated"}
    assert after[case.reading] == pytest.approx(before[case.reading])


def test_a_later_reading_of_power_keeps_the_same_runs_time(case, slower):
    predictor, _ = calibrated(measured(case.runs, 0.8, "power_w"), slower[0].bundle)
    assert ratio(predictor, case.near, case.reading) == pytest.approx(
        ratio(slower[0], case.near, case.reading)
    )


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_an_impossible_reading_is_refused_with_its_place(case, value):
    with pytest.raises(InputError, match=r"^runs\.csv, line 2: ") as refusal:
        calibrated([replace(case.near, readings={case.reading: value}, place="runs.csv, line 2")])
    assert refusal.value.field == case.reading


def test_a_run_far_off_the_prediction_is_used_and_named(case):
    predictor, report = calibrated(measured([case.near], 3, case.reading))
    assert [notice.code for notice in report.warnings] == ["suspect_row"]
    assert ratio(predictor, case.near, case.reading) > 2.5


def test_trust_fades_steadily_with_distance():
    predictor, _ = calibrated(measured([training(4096)], 1.5, "runtime_ms"))
    runs = [training(4096, gpus=8 * 2**doublings) for doublings in range(6)]
    ratios = [ratio(predictor, run, "runtime_ms") for run in runs]
    assert ratios == sorted(ratios, reverse=True) and ratios[0] > 1.45 and ratios[-1] == 1
    answers = [answer(predictor, run) for run in runs]
    assert [one["basis"]["runtime"] == "calibrated" for one in answers] == [True] * 2 + [False] * 4
    assert "far_from_calibration" in [notice["code"] for notice in answers[2]["notices"]]
    # Half way, the interval holds both the corrected answer and the uncorrected one.
    plain_ms, halfway = answer(PLAIN, runs[2])["runtime_ms"]["value"], answers[2]["runtime_ms"]
    assert halfway["low"] < plain_ms < 1.5 * plain_ms < halfway["high"]


def test_runs_of_two_layouts_each_keep_their_own_correction():
    runs = [serving(count, tp=tp) for tp in (1, 8) for count in (4, 16, 64)]
    predictor, _ = calibrated(measured(runs, [1] * 3 + [1.8] * 3, "tpot_ms"))
    assert [ratio(predictor, serving(24, tp=tp), "tpot_ms") for tp in (1, 8)] == pytest.approx(
        [1, 1.8], rel=0.07
    )


def test_a_released_correction_of_pytorch_stands_until_new_runs_come():
    part, run = BASE.parts["pytorch"], network("timm_training", 0)
    own = {"timing": {"@l40": 0.7}, "runtime_intervals": {"l40 tensor": [-0.01, 0.01]}, "power": None}
    old = replace(part, data=part.data | {"calibrated": {"l40": own}}, method=1)
    released = up_to_date(BASE.with_parts({"pytorch": old}))
    assert ratio(Predictor(released), run, "runtime_ms") == pytest.approx(2, rel=0.05)
    assert width(Predictor(released), run, "runtime_ms") > 0.3
    renewed, _ = calibrated(measured([run], 1, "runtime_ms"), released)
    assert ratio(renewed, run, "runtime_ms") == pytest.approx(1, rel=0.01)


def test_a_job_profile_is_not_calibrated_from():
    with pytest.raises(InputError, match="rows of op torch"):
        calibrated([Run({"op": "job", "gpu": "l4"}, {"runtime_ms": 1})])
