"""What ``gpucast collect`` does once its options are read."""

import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpucast_collector import fleet, session, spec_checks
from gpucast_collector.cases import Case, TimingSettings
from gpucast_collector.commands.progress import showing_progress
from gpucast_collector.devices import LocalGpu, absent_device, local_devices
from gpucast_collector.failures import CIRCUMSTANTIAL
from gpucast_collector.nvml import NoGpu
from gpucast_collector.recorder import OutcomeRecorder
from gpucast_collector.sweeps import AUDIT, SweepPart, load_sweep, model_cases
from gpucast_collector.sweeps.audit import audit_parts
from gpucast_collector.terminal import say
from gpucast_data.io.formatting import counted, duration, table_text
from gpucast_data.schema.errors import InputError

_INTERRUPTED = 130
_ASSUMED_GPU = "h100-sxm"
# Each line is printed if its figure is not zero.
_SUMMARY = {
    "store": "Added {rows:,} rows to {store}, {power_rows:,} with power.",
    "skipped": "Already there, as a row or a failure: {skipped:,}. See --again and --retry-failed.",
    "simulated_rows": "Simulated, and never learned from: {simulated_rows:,}.",
    "disturbed_rows": "Throttled or beside another process: {disturbed_rows:,}. A rerun retries them.",
    "failures": "Failed: {failures}. The messages are in the store's failures folder.",
    "unfinished_parts": "Out of time in: {unfinished_parts}. Run the same command to go on.",
}


def chosen_parts(
    sweeps: Sequence[str],
    of_audit: Sequence[str],
    model: str | None,
    tp: int,
    dtype: str | None,
    power: bool | None,
) -> list[SweepPart]:
    """The audit's parts, and then all other cases as one."""
    others = [name for name in sweeps or ["quick"] * (model is None) if name.lower() != AUDIT]
    is_audit = len(others) < len(sweeps)
    if of_audit and not is_audit:
        raise InputError("part", "--part goes with the audit, as in `collect audit --part power`.")
    cases = [case for name in others for case in load_sweep(name)]
    if model is not None:
        cases += model_cases(model, tp, dtype)
    parts = [*(audit_parts(of_audit) if is_audit else []), *([SweepPart(cases)] if cases else [])]
    if power is None:
        return parts
    return [part._replace(cases=[replace(case, power=power) for case in part.cases]) for part in parts]


@dataclass(frozen=True, kw_only=True)
class SweepRun:
    """Both methods print their result and return the exit status."""

    parts: list[SweepPart]
    indexes: list[int] | None
    gpu: object
    simulate: bool
    ray: str | None
    folder: Path
    settings: TimingSettings
    recorder: OutcomeRecorder
    as_json: bool
    _cut_short: list[str] = field(default_factory=list)

    def rehearse(self) -> int:
        try:
            devices = self._devices()
        except NoGpu as error:
            devices = [absent_device(index, self.gpu or _ASSUMED_GPU) for index in self.indexes or [0]]
            say(f"{error}\nThe times below are for {devices[0].spec.name}; --gpu names another.")
        listed, rows, by_part = [], [], {}
        for part in self.parts:
            cases, by_part[part.name] = self._runnable(part.cases, devices), 0.0
            for group in session.by_kind(devices):
                spec, left = group[0].spec, self.recorder.plan(cases, group[0])
                total_s: float = spec_checks.STARTING_S * len({case.engine[0] for case in left})
                for case in left:
                    s = spec_checks.expected_s(case, spec, self.settings)
                    total_s += s / (len(group) if case.gpus == 1 else 1)
                    told = {"power": case.power, "expected_s": round(s, 2), "part": part.name}
                    listed.append({"gpu": spec.name, **case.query, **case.options, **told})
                    rows.append((spec.name, f"{s:.1f} s", "yes" if case.power else "no", str(case)))
                by_part[part.name] = max(by_part[part.name], total_s)
        skipped, total_s = self.recorder.results.skipped, sum(by_part.values())
        named = {name: round(seconds) for name, seconds in by_part.items() if name}
        if self.as_json:
            print(
                json.dumps(
                    {"cases": listed, "skipped": skipped, "expected_s": round(total_s), "parts": named}
                )
            )
            return 0
        say(table_text([("gpu", "time", "power", "case"), *rows]), sys.stdout)
        each = "".join(f"\nPart {name}: about {duration(seconds)}." for name, seconds in named.items())
        whole = f"{counted(len(rows), 'case')} in about {duration(total_s)}"
        say(f"{each}\n{whole}. Already in the store: {skipped:,}.", sys.stdout)
        return 0

    def run(self) -> int:
        # Schedulers and `timeout` stop a job with SIGTERM.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._collect()
        except KeyboardInterrupt:
            say("Stopped. Run the same command to resume.")
            self._summarise()
            return _INTERRUPTED
        finally:
            signal.signal(signal.SIGTERM, previous)
        self._summarise()
        results = self.recorder.results
        kinds = results.failures.keys()
        return int(bool(kinds) and (not results.rows or not kinds.isdisjoint(CIRCUMSTANTIAL)))

    def _collect(self) -> None:
        with self.recorder, showing_progress(self.recorder, self.settings):
            if self.ray is not None:
                cases = [case for part in self.parts for case in part.cases]
                fleet.collect(
                    self.ray, cases, self.settings, self.recorder, gpu=self.gpu, simulate=self.simulate
                )
                return
            devices = self._devices()
            for cases, name, limit_s in self.parts:
                if any(
                    outcome.failure and outcome.failure.kind == "gpu_lost"
                    for outcome in self.recorder.results.outcomes
                ):
                    return
                if name and limit_s:
                    say(f"Part {name}, for at most {limit_s / 60:g} minutes.")
                try:
                    session.collect(
                        self._runnable(cases, devices), devices, self.settings, self.recorder, limit_s
                    )
                except TimeoutError:
                    self._cut_short.append(str(name))

    def _devices(self) -> list[LocalGpu]:
        devices = local_devices(self.indexes, gpu=self.gpu, simulate=self.simulate)
        for device in devices:
            marked = ", simulated" * device.simulated
            say(f"Device {device.index}: {device.name}, as {device.spec.name}{marked}.")
        for warning in dict.fromkeys(warning for device in devices for warning in device.warnings):
            say(f"Warning: {warning}")
        return devices

    def _runnable(self, wanted: list[Case], devices: Sequence[LocalGpu]) -> list[Case]:
        """A sweep serves nodes of any size, so its larger collectives are passed over, unless that is all."""
        most = max(map(len, session.by_kind(devices)))
        cases = [case for case in wanted if case.gpus <= most]
        if cases and (count := len(wanted) - len(cases)):
            say(f"Left out {count:,} collectives that need more GPUs than the {most} of --devices.")
        return cases or wanted

    def _summarise(self) -> None:
        results = self.recorder.results
        summary = {
            "store": str(self.folder),
            "rows": len(results.rows),
            "power_rows": sum(bool(row.get("power_w")) for row in results.rows),
            "simulated_rows": sum(row["simulated"] for row in results.rows),
            "disturbed_rows": sum(bool(row["disturbance"]) for row in results.rows),
            "skipped": results.skipped,
            "failures": dict(results.failures),
            "unfinished_parts": self._cut_short,
        }
        if self.as_json:
            print(json.dumps(summary))
            return
        summary["failures"] = ", ".join(f"{count:,} {kind}" for kind, count in results.failures.items())
        summary["unfinished_parts"] = ", ".join(self._cut_short)
        lines = [line for key, line in _SUMMARY.items() if summary[key]]
        if any(part.name for part in self.parts) and not self.simulate:
            lines.append("To see gpucast's error on these rows, run: gpucast audit --store {store}")
        say("\n".join(lines).format(**summary), sys.stdout)
