"""Measures cases one by one in worker processes, and outlives whatever a case does to them."""

import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from typing import cast

from gpucast_collector import spec_checks
from gpucast_collector.benches import WorkerSetup
from gpucast_collector.cases import Case, Engine, Outcome, TimingSettings
from gpucast_collector.child import Child
from gpucast_collector.devices import LocalGpu, environment
from gpucast_collector.failures import CaseError, Failure
from gpucast_data.stores.measurements import Measurement

# After these the worker can go on. After any other failure its CUDA context may be spoilt.
_HARMLESS = ("unsupported", "out_of_memory", "wrong_output")
# A failed capture costs a new worker, so after so many in a row a kind of kernel is no longer captured.
_MOST_FAILED_CAPTURES = 5


class Supervisor:
    """Measures on the first of ``devices``. A collective takes as many of them as it needs."""

    def __init__(self, devices: Sequence[LocalGpu], settings: TimingSettings) -> None:
        self._devices, self._settings = devices, settings
        self._workers: list[Child] = []
        self._engine: tuple[Engine, int] | None = None
        self._rendezvous: tempfile.TemporaryDirectory[str] | None = None
        self._broken: dict[tuple[Engine, int], str] = {}
        self._failed_captures: Counter[tuple[object, ...]] = Counter()
        self._aborted = threading.Event()
        self.lost = False  # The GPU is gone, and every further case would fail.

    def measure(self, case: Case) -> Outcome:
        """The case's row or its failure. Nothing that the case does raises here."""
        device = self._devices[0]
        outcome = Outcome(case, device.spec.name, device.simulated)
        try:
            spec_checks.check_before(case, self._devices)
            readings = self._readings(case)
            if "throttled" in (readings.get("disturbance") or ""):
                self._aborted.wait(self._settings.cool_down_s)
                readings = self._readings(case)
            spec_checks.check_after(case, device, readings["runtime_ms"])
        except CaseError as error:
            self.lost |= error.kind == "gpu_lost"
            return replace(outcome, failure=Failure(error.kind, str(error)))
        return replace(outcome, row=_provenance(case, device) | readings)

    def abort(self) -> None:
        """From another thread: make the case in progress, and every later one, fail now."""
        self._aborted.set()
        for worker in list(self._workers):
            worker.kill()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
        if self._rendezvous:
            self._rendezvous.cleanup()
        self._engine = self._rendezvous = None

    def _readings(self, case: Case) -> Measurement:
        family = case.op, case.backend, case.query.get("dtype")
        if self._failed_captures[family] < _MOST_FAILED_CAPTURES:
            try:
                readings = self._measured(case, graph=True)
            except CaseError as error:
                if error.kind != "capture":
                    raise
                self._failed_captures[family] += 1
            else:
                self._failed_captures[family] = 0
                return readings
        return self._measured(case, graph=False)

    def _measured(self, case: Case, graph: bool) -> Measurement:
        self._start(case.engine)
        message = {"case": asdict(case), "graph": graph}
        try:
            return self._ask([message] * case.gpus, self._settings.time_limit_s)
        except CaseError as error:
            # The other ranks of a collective may be waiting for the one that failed.
            if error.kind not in _HARMLESS or case.gpus > 1:
                self.close()
            raise

    def _start(self, engine: tuple[Engine, int]) -> None:
        if engine == self._engine:
            return
        if engine in self._broken:
            raise CaseError("setup", self._broken[engine])
        self.close()
        name, count = engine
        group = self._devices[:count]
        try:
            if count > 1:
                self._rendezvous = tempfile.TemporaryDirectory(prefix="gpucast-")
            for _ in group:
                self._workers.append(Child("gpucast_collector.worker", environment(group)))
            folder = self._rendezvous.name if self._rendezvous else None
            setup = partial(WorkerSetup, engine=name, settings=self._settings, ranks=count, rendezvous=folder)
            setups = [asdict(setup(device=device, rank=rank)) for rank, device in enumerate(group)]
            self._ask(setups, self._settings.start_limit_s)
        except (CaseError, OSError) as error:
            self.close()
            if isinstance(error, CaseError) and error.kind == "gpu_lost":
                raise
            self._broken[engine] = f"The {name} worker did not start. {error}"
            raise CaseError("setup", self._broken[engine]) from error
        self._engine = engine

    def _ask(self, messages: Sequence[object], limit_s: float) -> Measurement:
        """The first worker's answer, once all have answered."""
        if self._aborted.is_set():
            raise CaseError("crash", "The collector was stopped.")
        for worker, message in zip(self._workers, messages, strict=True):
            worker.send(message)
        deadline = time.monotonic() + limit_s
        answers: list[Measurement] = [
            worker.receive(max(round(deadline - time.monotonic(), 1), 0.1)) for worker in self._workers
        ]
        # A collective is only as undisturbed as each of its GPUs.
        disturbances = [answer["disturbance"] for answer in answers if answer.get("disturbance")]
        return answers[0] | {"disturbance": disturbances[0] if disturbances else None}


def _provenance(case: Case, device: LocalGpu) -> Measurement:
    spec = device.spec
    return {
        **cast(Measurement, case.query | case.options),
        "gpu": spec.name,
        "gpu_spec": spec.sheet_text,
        "power_limit_w": device.power_limit_w,
        "source": "collector",
        "simulated": device.simulated,
        "device_name": device.name,
        "gpu_uuid": device.uuid,
        "driver_version": device.driver_version,
        "case_id": case.id,
        "measured_at": datetime.now(UTC).isoformat(timespec="microseconds"),
    }
