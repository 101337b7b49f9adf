"""Measure a list of cases on this machine's GPUs."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from gpucast_collector.cases import Case, TimingSettings
from gpucast_collector.devices import LocalGpu, local_devices
from gpucast_collector.recorder import OutcomeRecorder, Results
from gpucast_collector.supervisor import Supervisor


def measure(
    cases: Sequence[Case],
    devices: Sequence[LocalGpu] | None = None,
    store: Path | None = None,
    settings: TimingSettings | None = None,
) -> Results:
    """Measure each case on each kind of GPU among ``devices``, by default the first GPU here.

    Rows also go to ``store`` as they come, if one is given. Before learning from a row, look at its
    ``simulated`` and ``disturbance``.
    """
    devices = devices or local_devices([0])
    with OutcomeRecorder(store) as recorder:
        collect(cases, devices, settings or TimingSettings(), recorder)
    return recorder.results


def by_kind(devices: Sequence[LocalGpu]) -> list[list[LocalGpu]]:
    """Groups of devices that share the cases among them."""
    groups = defaultdict(list)
    for device in devices:
        groups[device.kind].append(device)
    return list(groups.values())


def in_order(cases: Sequence[Case]) -> list[Case]:
    """By engine, PyTorch first. Within one they are shuffled, so that warming up favours no shape."""
    return sorted(cases, key=lambda case: (case.op == "mlir", case.engine, case.id))


def queues(cases: Sequence[Case]) -> tuple[deque[Case], deque[Case]]:
    """The cases for one GPU, and the collectives, each in order."""
    ordered = in_order(cases)
    return deque(it for it in ordered if it.gpus == 1), deque(it for it in ordered if it.gpus > 1)


def collect(
    cases: Sequence[Case],
    devices: Sequence[LocalGpu],
    settings: TimingSettings,
    recorder: OutcomeRecorder,
    limit_s: float | None = None,
) -> None:
    """Run what ``recorder`` still lacks. Collectives come last, when they have the GPUs to themselves.

    After ``limit_s`` it drops the cases in progress, and raises TimeoutError.
    """
    start = time.monotonic()
    alone, together = [], []
    for group in by_kind(devices):
        shared, collectives = queues(recorder.plan(cases, group[0]))
        alone += [(Supervisor([device], settings), shared) for device in group]
        together.append((Supervisor(group, settings), collectives))
    for lanes in (alone, together):
        _run(lanes, recorder, limit_s and limit_s - (time.monotonic() - start))


def _run(
    lanes: Sequence[tuple[Supervisor, deque[Case]]], recorder: OutcomeRecorder, limit_s: float | None
) -> None:
    if not any(queue for _, queue in lanes):
        return
    stopping = threading.Event()

    def drain(supervisor: Supervisor, queue: deque[Case]) -> None:
        with closing(supervisor):
            while not (stopping.is_set() or supervisor.lost):
                try:
                    case = queue.popleft()
                except IndexError:
                    return
                outcome = supervisor.measure(case)
                if outcome.row or not stopping.is_set():  # A case that we cut short did not fail.
                    recorder.record(outcome)

    with ThreadPoolExecutor(len(lanes)) as threads:
        try:
            for lane in as_completed([threads.submit(drain, *lane) for lane in lanes], limit_s):
                lane.result()
        finally:
            stopping.set()
            for supervisor, _ in lanes:
                supervisor.abort()
