"""Job profiles. The stored samples pin format 1; the watched one's readings are made up."""

import base64
import copy
import json
import random
import zlib
from pathlib import Path

import jsonschema
import pandas as pd
import pytest

import gpucast
from gpucast_data.gpus import catalogue
from gpucast_data.schema.json_schema import schema_of
from gpucast_data.workloads.job import MAX_ANNOTATED_BYTES, job_text, traced_job
from gpucast_data.workloads.torch import TorchSettings
from gpucast_models.workloads.job.answer import JobAnswer
from gpucast_models.workloads.torch.library import load_traces

STORED = Path(__file__).with_name("stored")
WATCHED_ON = "a100-sxm-80gb"


def stored(kind):
    return json.loads((STORED / f"job-profile-1-{kind}.json").read_text())


def watched(gpu, **readings):
    job = stored("watched")
    job["profile"]["run"] |= readings
    return gpucast.predict(job | {"gpu": gpu})


def packed(content):
    job = stored("packed")
    job["profile"]["packed_trace"] = base64.b64encode(content).decode()
    return job


def with_trace(**changes):
    job = stored("traced")
    job["profile"]["trace"] |= changes
    return job


@pytest.mark.parametrize("kind", ["traced", "packed"])
def test_a_traced_job_is_its_step_repeated(kind, tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(stored("traced")["profile"]["trace"]))
    step = gpucast.predict_module(tmp_path / "trace.json", gpu="l40s")
    job = gpucast.predict(stored(kind) | {"gpu": "l40s"})
    jsonschema.validate(job, schema_of(JobAnswer))
    for name in ("runtime_ms", "energy_j"):
        assert job[name] == pytest.approx({end: 200_000 * value for end, value in step[name].items()})
    assert (job["memory_bytes"], job["flops"]) == (step["memory_bytes"], 200_000 * step["flops"])
    assert (job["step"]["parameters"], job["step"]["runtime_ms"]) == (20_878_312, step["runtime_ms"])


def test_predict_torch_saves_a_profile_that_every_door_takes(cli, tmp_path):
    trace, path = tmp_path / "trace.json", tmp_path / "job.json"
    trace.write_text(json.dumps(stored("traced")["profile"]["trace"]))
    assert (
        cli("predict", "torch", trace, "--gpu", "t4", "--save-profile", path, "--steps", 200000).status == 0
    )
    step = stored("traced")["profile"]["trace"]["step"] | {"compile": False}
    assert json.loads(path.read_text()) == with_trace(version=2, step=step)
    query = stored("traced") | {"gpu": "l4"}
    answer = gpucast.predict(query)
    assert cli("predict", "job", path, "--gpu", "l4", "--json").json_lines == [answer]
    assert "200,000" in cli("predict", "job", path, "--gpu", "l4").out
    pd.DataFrame([query | {"profile": json.dumps(query["profile"])}]).to_csv(tmp_path / "q.csv", index=False)
    assert cli("predict", "--input", tmp_path / "q.csv", "--json").json_lines == [answer]
    assert gpucast.predict_many(pd.DataFrame([query]))["runtime_ms"][0] == answer["runtime_ms"]["value"]
    assert gpucast.rank(path, ["l4"])["ranking"][0]["runtime_ms"] == answer["runtime_ms"]
    assert cli("slurm", path, "--gpu", "l4", "--json").json_lines[0]["runtime_ms"] == answer["runtime_ms"]
    assert "--save-profile" in cli("predict", "torch", trace, "--gpu", "t4", "--steps", 5).err
    assert "not a job profile" in cli("predict", "job", trace, "--gpu", "t4").err


def test_the_largest_real_trace_fits_in_an_annotation():
    trace = max(filter(None, load_traces("timm_training").values()), key=lambda it: len(it.ops))
    job = traced_job(trace.to_json(), 10, TorchSettings())
    assert len(job_text(job)) < MAX_ANNOTATED_BYTES < len(job_text(trace.to_json()))
    assert gpucast.predict(job | {"gpu": "h100"})["step"]["parameters"] == trace.parameters


def test_a_watched_run_answers_with_its_readings_on_its_gpu():
    answer = watched(WATCHED_ON)
    jsonschema.validate(answer, schema_of(JobAnswer))
    values = [answer[name]["value"] for name in ("runtime_ms", "power_w", "energy_j", "memory_bytes")]
    assert values == pytest.approx([3_600_000, 310, 310 * 3600, 30 * 2**30])
    assert set(answer["basis"].values()) == {"measured_gpu"}
    assert set(watched(WATCHED_ON, simulated=True)["basis"].values()) == {"extrapolated"}
    assert watched(WATCHED_ON, power_w=None)["basis"]["power"] == "extrapolated"


def test_only_the_busy_part_of_a_watched_run_is_scaled():
    faster, slower = watched("h100-sxm"), watched("t4")
    assert 0.2 * 3.6e6 < faster["runtime_ms"]["value"] < 3.6e6 < slower["runtime_ms"]["value"]
    assert faster["runtime_ms"]["high"] > 2 * faster["runtime_ms"]["low"]
    assert (faster["basis"]["runtime"], slower["basis"]["runtime"]) == ("transferred", "extrapolated")
    assert (faster["fits"], slower["fits"]) == (True, False)
    assert watched("b200", utilization=0)["runtime_ms"]["value"] == pytest.approx(3.6e6)
    assert watched("b200", utilization=None)["runtime_ms"]["high"] >= 3.6e6


def test_a_watched_run_stays_physical_on_every_gpu():
    chance = random.Random(0)
    for gpu in [*catalogue().values()] * 5:
        readings = {
            "utilization": chance.choice([None, 0, 1, chance.random()]),
            "power_w": chance.choice([None, 1, 200, 900]),
            "shared": chance.random() < 0.3,
        }
        answer = watched(gpu.name, **readings)
        for name in ("runtime_ms", "power_w", "energy_j", "memory_bytes"):
            assert 0 < answer[name]["low"] <= answer[name]["value"] <= answer[name]["high"]
        assert gpu.name == WATCHED_ON or gpu.idle_w <= answer["power_w"]["value"] <= gpu.limit_w


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"op": "job", "profile": "train.py:build"}, "must be a job profile"),
        (lambda: {"op": "job", "profile": stored("watched")["profile"] | {"version": 2}}, "Upgrade"),
        (lambda: {"op": "job", "profile": stored("watched")["profile"] | {"trace": {}}}, "holds one of"),
        (lambda: {"op": "job", "profile": stored("watched")["profile"] | {"run": {"gpu": 1}}}, "runtime_ms"),
        (lambda: packed(zlib.compress(b" " * 2**25)), "at most 10,000 distinct ops and 4 MiB"),
        (lambda: packed(zlib.compress(b"[" * 10_000)), "nested"),
        (lambda: packed(zlib.compress(b"{}")[:-3]), "cut short"),
        (lambda: packed(b"not zlib"), "damaged"),
        (lambda: with_trace(ops=stored("traced")["profile"]["trace"]["ops"] * 1000), "10,000 distinct"),
        (lambda: with_trace(tensors=[["fp32", [2**59] * 100_000, "dense", 4]]), "damaged.* 64"),
    ],
)
def test_a_bad_profile_is_refused(make, words):
    with pytest.raises(gpucast.InputError, match=words) as raised:
        gpucast.predict(make() | {"gpu": "h100"})
    assert raised.value.field == "profile"


def test_a_cap_cannot_be_put_on_a_watched_run():
    with pytest.raises(gpucast.InputError, match="Watch the job again"):
        gpucast.predict(stored("watched") | {"gpu": "h100", "power_limit_w": 300})


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("kind", ["traced", "watched"])
def test_a_damaged_profile_is_answered_or_refused(kind):
    chance, refused = random.Random(1), 0
    odd = [None, 0, -1, 2**59, 1e300, float("nan"), "", "attention", "convolution", [], {}, [0], True]
    for _ in range(300):
        job = stored(kind) | {"gpu": "l4"}
        holder, key = chance.choice(list(places(job["profile"])))
        holder[key] = copy.copy(chance.choice(odd))
        (answer,) = gpucast.predict_many([job])
        json.dumps(answer, allow_nan=False)
        refused += "error" in answer
    assert 0 < refused < 300
