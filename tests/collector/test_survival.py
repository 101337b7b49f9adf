"""Nothing measured is lost, whatever a case, a user or the disk does."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from gpucast_collector import spec_checks
from gpucast_collector.cases import Case, Outcome
from gpucast_collector.devices import local_devices
from gpucast_collector.failures import CaseError, Failure
from gpucast_collector.recorder import OutcomeRecorder, read_failures
from gpucast_collector.session import in_order, measure
from gpucast_collector.supervisor import Supervisor
from gpucast_data.schema.errors import GpucastError
from gpucast_data.stores import parquet_store

SOUND, WRONG, NAN, OUT_OF_MEMORY, CRASH, HANG, UNCAPTURABLE, LOST = range(1, 9)


def softmax(rows, cols=64):
    return Case.of({"op": "softmax", "rows": rows, "cols": cols}, power=False)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Turns the faults on. A worker that hangs writes its process id here."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faults")), prepend=os.pathsep)
    monkeypatch.setenv("FAULT_MARKER", str(tmp_path / "hung"))
    return tmp_path / "hung"


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.slow
def test_each_fault_is_a_failure_and_the_next_case_runs(driver, hasty, marker):
    with closing(Supervisor(local_devices(simulate=True), replace(hasty, time_limit_s=15))) as supervisor:
        failures = [supervisor.measure(softmax(fault)).failure for fault in range(WRONG, HANG + 1)]
        assert [failure.kind for failure in failures] == [
            *("wrong_output", "wrong_output", "out_of_memory", "crash", "timeout")
        ]
        assert "Segmentation fault" in failures[3].message
        assert "an illegal memory access" in failures[3].message
        assert has_ended(int(marker.read_text()))
        assert supervisor.measure(softmax(2**20, 2**20)).failure.kind == "out_of_memory"
        assert supervisor.measure(softmax(UNCAPTURABLE)).row["disturbance"] is None
        driver.set(reasons=0x40)
        assert supervisor.measure(softmax(SOUND)).row["disturbance"] == "throttled"
        assert not supervisor.lost
        assert supervisor.measure(softmax(LOST)).failure.kind == "gpu_lost"
        assert supervisor.lost


def test_fp32_attention_may_run_at_the_rate_of_tf32():
    [device] = local_devices(simulate=True, gpu="a100-sxm-80gb")
    sizes = {"batch": 8, "q_len": 4096, "kv_len": 4096, "heads": 16, "head_dim": 64, "causal": False}
    case = Case.of({"op": "attention", "dtype": "fp32", **sizes})
    spec_checks.check_after(case, device, 12)  # 46 TFLOP/s, where the CUDA cores reach 19.5.
    with pytest.raises(CaseError, match="beats the peak rate"):
        spec_checks.check_after(case, device, 2)


def test_a_failed_capture_changes_how_that_case_alone_is_timed(hasty, monkeypatch):
    def answer(self, messages, limit_s):
        [message] = messages
        if message["graph"] and message["case"]["query"]["rows"] == UNCAPTURABLE:
            raise CaseError("capture", "operation not permitted when stream is capturing")
        return {"runtime_ms": 1, "timing": "graph" if message["graph"] else "events"}

    monkeypatch.setattr(Supervisor, "_start", lambda *_: None)
    monkeypatch.setattr(Supervisor, "_ask", answer)
    supervisor = Supervisor(local_devices(simulate=True), hasty)
    timings = [supervisor.measure(softmax(rows)).row["timing"] for rows in (UNCAPTURABLE, SOUND)]
    assert timings == ["events", "graph"]


def test_a_result_above_the_peak_rate_is_refused():
    [device] = local_devices(simulate=True, gpu={"like": "t4", "peak_tflops": {"fp32": 0.1}})
    case = Case.of({"op": "gemm", "dtype": "fp32"} | dict.fromkeys("mnk", 1000))
    spec_checks.check_after(case, device, runtime_ms=20)
    with pytest.raises(CaseError, match="beats the peak rate"):
        spec_checks.check_after(case, device, runtime_ms=17)


def collector(folder, cases):
    sweep = folder.with_name(f"{cases[0].id}.json")
    sweep.write_text(json.dumps([case.query for case in cases]))
    command = [sys.executable, "-m", "gpucast_collector", "collect", sweep, "--store", folder, "--simulate"]
    return subprocess.Popen(
        [*command, "--no-power", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    )


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_keeps_its_rows_and_resumes(tmp_path, marker, stop):
    folder = tmp_path / "store"
    pool = in_order([softmax(rows, cols) for rows in (SOUND, HANG) for cols in range(1, 30)])
    sound = [case for case in pool if case.query["rows"] == SOUND][:2]
    cases = [*sound, next(case for case in reversed(pool) if case.query["rows"] == HANG)]
    with collector(folder, cases) as process:
        wait_for(lambda: marker.exists() and marker.read_text())
        process.send_signal(stop)
        _, err = process.communicate()
    wait_for(lambda: has_ended(int(marker.read_text())))
    assert "Traceback" not in err
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert sorted(parquet_store.read(folder, "softmax")["case_id"]) == [case.id for case in sound]
    [device] = local_devices(simulate=True)
    assert OutcomeRecorder(folder, resume=True).plan(cases, device) == cases[2:]


@pytest.mark.slow
def test_two_collectors_share_a_store(tmp_path):
    folder = tmp_path / "store"
    processes = [collector(folder, [softmax(rows, cols) for cols in (8, 9, 10)]) for rows in (1, 2)]
    assert [json.loads(process.communicate()[0])["rows"] for process in processes] == [3, 3]
    assert len(parquet_store.read(folder, "softmax")) == 6
    assert len(parquet_store.parts(folder)) == 2
    again = collector(folder, [softmax(rows, 8) for rows in (1, 2)])
    assert json.loads(again.communicate()[0]).items() >= {"rows": 0, "skipped": 2}.items()


def outcome_of(case, device, kind=None, **columns):
    row = case.query | {"gpu": device.spec.name, "simulated": True, "runtime_ms": 1.0, "case_id": case.id}
    result = {"failure": Failure(kind, "why")} if kind else {"row": row | columns}
    return Outcome(case, device.spec.name, True, **result)


def test_what_a_rerun_still_has_to_do(tmp_path):
    [device], cases = local_devices(simulate=True, gpu="t4"), [softmax(rows) for rows in range(1, 8)]
    results = [
        {},
        {"kind": "crash"},
        {"kind": "setup"},
        {"disturbance": "throttled"},
        {"power_limit_w": 60},
        {"gpu": "l4"},
        {"simulated": False},
    ]
    with OutcomeRecorder(tmp_path) as recorder:
        for case, result in zip(cases, results, strict=True):
            recorder.record(outcome_of(case, device, **result))
    [log] = (tmp_path / "failures").iterdir()
    log.write_text(log.read_text() + '{"version": 1, "gpu": "t')
    assert [failure["kind"] for failure in read_failures(tmp_path)] == ["crash", "setup"]
    assert OutcomeRecorder(tmp_path, resume=True).plan(cases + cases, device) == cases[2:]
    assert OutcomeRecorder(tmp_path, resume=True, retry_failed=True).plan(cases, device) == cases[1:]
    assert OutcomeRecorder(tmp_path).plan(cases, device) == cases


def test_a_full_disk_stops_the_sweep_and_leaves_the_store_whole(tmp_path, monkeypatch, hasty):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    [device] = devices = local_devices(simulate=True)
    with pytest.raises(GpucastError, match="No space left"), OutcomeRecorder(tmp_path) as recorder:
        for rows in (1, 2):
            recorder.record(outcome_of(softmax(rows), device))
        monkeypatch.setattr(os, "fsync", full_disk)
        recorder.record(outcome_of(softmax(3), device))
    with pytest.raises(GpucastError, match="No space left"):
        measure([softmax(2**20, 2**20)], devices, tmp_path, hasty)
    assert sorted(parquet_store.read(tmp_path, "softmax")["rows"]) == [1, 2]
