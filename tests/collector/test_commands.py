import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpucast_collector import devices
from gpucast_collector.cases import Case
from gpucast_data.gpus import resolve_gpu
from gpucast_data.stores import parquet_store

ROOT = Path(__file__).parents[2]
ABSENT = (
    "xgboost pydantic flask mlflow platformdirs pooch psutil llvmlite yaml ray iree huggingface_hub sklearn"
    " bs4 charset_normalizer msgspec"
)
H100 = {"name": "NVIDIA H100 80GB HBM3", "sms": 132, "memory_mib": 81559, "l2_mib": 50}


@pytest.fixture
def cuda_sees(monkeypatch):
    """What a CUDA build of PyTorch would report."""

    def see(*gpus):
        monkeypatch.setattr(devices, "cuda_view", lambda: {"cuda_version": "12.8", "gpus": list(gpus)})

    return see


@pytest.mark.parametrize("command", [["collect"], ["watch", "--", "touch", "ran"], ["doctor"]])
@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"Init": 12}, "No NVIDIA driver"),
        ({"Init": 9}, "not loaded"),
        ({"Init": 18}, "Version mismatch"),
        ({"Init": 4}, "No permission"),
        ({"gpus": 0}, "sees no GPU"),
    ],
)
def test_without_a_gpu_each_command_says_why_and_does_nothing(
    driver, run_cli, cuda_sees, command, state, words
):
    driver.set(**state)
    cuda_sees()
    status, out, err = run_cli(*command)
    assert status == 1
    assert words in out + err
    assert not Path("home").exists()
    assert not Path("ran").exists()


def test_doctor_tells_what_would_narrow_the_rows(driver, run_cli, cuda_sees):
    cuda_sees(H100 | {"uuid": "feed-0"})
    driver.set(mig=1, TotalEnergyConsumption=3, processes=2, reasons=0x24, name="NVIDIA Z9")
    status, out, _ = run_cli("doctor", "--json")
    report = json.loads(out)
    assert (status, report["ready"]) == (0, True)
    warnings = " ".join(finding["detail"] for finding in report["findings"] if finding["status"] == "warning")
    for words in (
        "MIG",
        "energy: not supported",
        "processes use it (2)",
        "(software_thermal)",
        "lacks NVIDIA Z9",
    ):
        assert words in warnings


@pytest.mark.slow
def test_a_pytorch_that_cannot_use_the_gpu_is_named(driver, run_cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _, err = run_cli("collect")
    assert status == 1
    assert "built without CUDA" in err or "can use no GPU" in err


def test_cudas_numbers_reach_the_right_sensors_and_the_right_gpu(driver, cuda_sees, monkeypatch):
    driver.set(gpus=4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-feed-1")
    cuda_sees(H100 | {"uuid": "feed-3"}, H100 | {"uuid": "feed-1", "sms": 114})
    first, second = devices.local_devices()
    assert (first.uuid, first.gpu, first.warnings, first.simulated) == ("GPU-feed-3", "h100-sxm", (), True)
    assert "114 SMs" in second.warnings[0]
    assert devices.environment([second, first]) == {"CUDA_VISIBLE_DEVICES": "GPU-feed-1,3"}


def test_an_unknown_gpu_gets_a_sheet_to_fill_in(driver, run_cli, cuda_sees):
    cuda_sees(H100 | {"uuid": "feed-0", "name": "NVIDIA Z9"})
    status, _, err = run_cli("collect")
    assert status == 1
    sheet = json.loads(err.splitlines()[-1]) | {"bandwidth_gb_s": 3000, "peak_tflops": {"bf16": 900}}
    assert resolve_gpu(sheet)[0].limit_w == 700
    Path("gpu.json").write_text(json.dumps(sheet))
    status, out, _ = run_cli("collect", "--gpu", "gpu.json", "--dry-run", "--json")
    assert (status, json.loads(out)["cases"][0]["gpu"]) == (0, "NVIDIA Z9")


def test_a_dry_run_needs_no_gpu_and_shares_the_time_among_devices(driver, run_cli):
    driver.set(Init=12)
    one, four = (
        json.loads(run_cli("collect", "--dry-run", "--json", *more)[1]) for more in ([], ["--devices", "0-3"])
    )
    assert 90 < one["expected_s"] < 150
    assert four["expected_s"] < one["expected_s"] / 2
    assert {case["op"] for case in four["cases"]} - {case["op"] for case in one["cases"]} == {"collective"}
    assert "attention batch=1" in run_cli("collect", "--from-model", "Qwen/Qwen3-32B", "--dry-run")[1]
    assert not Path("home").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quik"], "Did you mean 'quick'"),
        (["--devices", "one"], "like 0,1"),
        (["--devices", "1", "--simulate"], "no GPU 1"),
        (["--gpu", "h100-smx"], "h100-sxm"),
        (["--tp", "2"], "--from-model"),
    ],
)
def test_bad_options_are_explained(driver, run_cli, arguments, words):
    status, out, err = run_cli("collect", *arguments)
    assert (status, out) == (1, "")
    assert words in err


def test_watch_records_a_job_and_passes_on_its_status(driver, run_cli):
    driver.set(watts=250, used_mib=1000)
    grow = "printf 'watts 250\\nused_mib 3000\\n' > new; mv new nvml-state"
    status, out, err = run_cli(
        "watch", "--out", "jobs.jsonl", "--", "sh", "-c", f"{grow}; sleep 2; echo hi; exit 3"
    )
    assert (status, out) == (3, "hi\n")
    assert "2,000 MiB" in err
    record = json.loads(Path("jobs.jsonl").read_text())
    assert record["runtime_ms"] >= 2000
    assert record["energy_j"] == pytest.approx(250 * record["runtime_ms"] / 1e3, rel=0.1)
    assert (record["simulated"], record["gpus"][0]["memory_bytes"]) == (True, 2000 * 2**20)


@pytest.mark.parametrize("fault", [4, 15])
def test_watch_passes_over_a_forbidden_or_lost_gpu_unless_it_was_named(driver, run_cli, fault):
    driver.set(gpus=3, faulty_gpu=1, fault=fault)
    status, _, err = run_cli("watch", "--out", "jobs.jsonl", "--", "true")
    assert (status, "GPU 1 is not watched" in err) == (0, True)
    assert [gpu["index"] for gpu in json.loads(Path("jobs.jsonl").read_text())["gpus"]] == [0, 2]
    assert run_cli("watch", "--devices", "1", "--", "true")[0] == 1


def test_a_name_that_is_not_text_stops_nothing(driver, run_cli, cuda_sees):
    cuda_sees(H100 | {"uuid": "feed-0"})
    driver.set(garbled=1)
    assert run_cli("watch", "--", "true")[0] == 0
    status, out, _ = run_cli("doctor")
    assert (status, "not text" in out) == (0, True)


def test_watch_reports_a_job_that_is_short_killed_or_absent(driver, run_cli):
    status, _, err = run_cli("watch", "--", "sh", "-c", "kill $$")
    assert status == 143
    assert "too short" in err
    assert "Cannot run 'no-such-job'" in run_cli("watch", "--", "no-such-job")[2]


@pytest.mark.slow
def test_the_collector_runs_from_a_bare_checkout_on_an_offline_node(driver, tmp_path):
    blocked = [*ABSENT.split(), "gpucast", "gpucast_models", "gpucast_planner", "gpucast_service"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked}))")
    (tmp_path / "sweep.json").write_text(json.dumps({"op": "softmax", "rows": 4, "cols": 8, "power": False}))
    environment = os.environ | {"PYTHONPATH": f"data:collector:{tmp_path}", "XDG_DATA_HOME": str(tmp_path)}
    environment.pop("GPUCAST_HOME", None)

    def run(*arguments):
        command = [sys.executable, "-m", "gpucast_collector", *arguments, "--simulate", "--json"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("collect", tmp_path / "sweep.json")["rows"] == 1
    [case_id] = parquet_store.read(tmp_path / "gpucast/measurements", "softmax")["case_id"]
    assert case_id == Case.of({"op": "softmax", "rows": 4, "cols": 8}, power=False).id
    assert len(run("quick", "--from-model", "Qwen/Qwen3-32B", "--dry-run")["cases"]) > 100
    assert len(run("collect", "audit", "--dry-run")["parts"]) == 5
