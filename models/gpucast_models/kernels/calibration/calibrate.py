"""Calibrate a bundle's kernels through the same compiled code as users' queries, and cross-validate that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpucast_data.fields import fields_of
from gpucast_data.io.formatting import counted
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.stores import measurements
from gpucast_models.bundle.storage import Bundle
from gpucast_models.kernels.calibration.gaussian_process import (
    POWER,
    Prior,
    carried_shares,
    case_of,
    fit_kernel_correction,
    prior_for,
)
from gpucast_models.kernels.calibration.observed import (
    Observed,
    merged,
    observed_in,
    stored_rows,
    usable,
    with_backends,
)
from gpucast_models.kernels.corrections.correction import NO_CORRECTION, KernelCorrection, KernelPlaces
from gpucast_models.kernels.corrections.stored import PART, Calibration, KernelFit, uncalibrated
from gpucast_models.kernels.machine_code.program import kernel_of
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.kernels.routing import Route
from gpucast_models.physics.estimates import Outputs
from gpucast_models.physics.features import Conditions, describe
from gpucast_models.stats.arrays import Floats, Mask
from gpucast_models.stats.errors import log_errors
from gpucast_models.stats.holdout import held_out
from gpucast_models.stats.improvements import CalibrationReport, Improvement

# An eager timing that is nearly all launch cost leaves the device at least this share of our estimate.
_LEAST_DEVICE_SHARE = 1 / 3
# The effect of a cap or clock is known to about this share of its logarithm.
_THROTTLE_DOUBT = 0.3
_AT_THE_CAP = 0.95


class Predicted(NamedTuple):
    free: Outputs
    out: Outputs
    """Under each row's cap and clock."""
    host_ms: Floats
    """What each row's timing includes beside device time."""

    def reading(self, name: str, end: str = "") -> Floats:
        """As it would be measured."""
        value: Floats = getattr(self.out, name + end) + (self.host_ms if name == "runtime_ms" else 0)
        return value


@dataclass(frozen=True)
class TrialModel:
    """An uncalibrated predictor with trial corrections."""

    predictor: KernelPredictor
    runtime: KernelCorrection = NO_CORRECTION
    power: KernelCorrection = NO_CORRECTION

    def route(self, rows: Observed, conditions: Conditions = Conditions()) -> Route:  # noqa: B008 (frozen)
        return self.predictor.router.route(
            rows.kind, rows.gpu, rows.dtype, rows.backend, rows.variant, conditions
        )

    def predict(self, rows: Observed) -> Predicted:
        numbers, host_ms = np.empty((len(Outputs._fields), len(rows))), np.zeros(len(rows))
        for conditions, which in rows.by_conditions():
            route = self.route(rows, conditions)
            program = route.program
            if self.runtime is not NO_CORRECTION or self.power is not NO_CORRECTION:
                program = program.corrected(self.runtime, self.power)
            numbers[:, which] = program.many(rows.sizes[which])
            host_ms[which] = conditions.eager * route.evidence.rates.host_ms
        free = out = Outputs._make(numbers)
        if rows.cap_w.any() or rows.clock_mhz.any():
            out, _ = self.predictor.throttle(free, rows.gpu, rows.cap_w, rows.clock_mhz)
        return Predicted(free, out, host_ms)

    def places(self, rows: Observed, runtime_ms: Floats) -> KernelPlaces:
        setting = self.route(rows).program.context.setting
        return KernelPlaces.of(describe(kernel_of(rows.kind, rows.sizes.T), setting, runtime_ms)[1])

    def fitted(self, rows: Observed, runtime: Prior, power: Prior) -> "TrialModel":
        return self.with_runtime(rows, runtime).with_power(rows, power)

    def with_runtime(self, rows: Observed, prior: Prior) -> "TrialModel":
        model = replace(self, runtime=fit_kernel_correction(prior, *self.runtime_errors(rows)))
        if rows.cap_w.any():
            # A slower kernel draws less, and so is throttled less: go round again from the first fit.
            model = replace(self, runtime=fit_kernel_correction(prior, *model.runtime_errors(rows)))
        return model

    def with_power(self, rows: Observed, prior: Prior) -> "TrialModel":
        """Power follows from the load, so this comes after the runtime."""
        if not has_power(rows).any():
            return self
        return replace(self, power=fit_kernel_correction(prior, *self.power_errors(rows)))

    def runtime_errors(self, rows: Observed) -> tuple[KernelPlaces, Floats, Floats]:
        """Against the uncorrected runtime with no cap or clock, and each error's added variance."""
        plain = TrialModel(self.predictor).predict(rows)
        free, out, host_ms = plain if self.runtime is NO_CORRECTION else self.predict(rows)
        least_ms = (host_ms > 0) * _LEAST_DEVICE_SHARE * out.runtime_ms
        device_ms = np.maximum(rows.runtime_ms - host_ms, least_ms)
        slowdown = np.log(out.runtime_ms / free.runtime_ms)
        errors = np.log(device_ms / plain.free.runtime_ms) - slowdown
        unsure = (_THROTTLE_DOUBT * slowdown) ** 2 + np.log1p(host_ms / out.runtime_ms) ** 2
        return self.places(rows, free.runtime_ms), errors, unsure

    def power_errors(self, rows: Observed) -> tuple[KernelPlaces, Floats, Floats]:
        rows = rows.take(has_power(rows))
        free, out, host_ms = replace(self, power=NO_CORRECTION).predict(rows)
        unsure = (_THROTTLE_DOUBT * np.log(out.power_w / free.power_w)) ** 2
        # A GPU idles between eager launches.
        unsure += np.log1p(host_ms / out.runtime_ms) ** 2
        return self.places(rows, free.runtime_ms), np.log(rows.power_w / out.power_w), unsure


def has_power(rows: Observed) -> Mask:
    """A reading that is held at a cap says nothing of what the kernel would draw."""
    return rows.power_w < np.where(rows.cap_w > 0, _AT_THE_CAP * rows.cap_w, np.inf)


MOST_FITS = 64
_FOLDS, _MOST_LEFT_OUT_ALONE = 5, 12
# A row this many times off what the others predict, or all rows this far from the bundle, are suspect.
_WILD = 3
_WILD_ROWS_NAMED = 3
# Cross-validation on a few rows is noisy, so only an error that grows by this factor and margin is told.
_WORSE, _NEGLIGIBLE = 1.25, 0.03
_LEAST_MOE_ROWS = 100
_READINGS = ("runtime_ms", "power_w")


def calibrate_kernels(
    bundle: Bundle, frames: Mapping[str, pd.DataFrame], report: CalibrationReport, *, refit: bool = False
) -> Bundle:
    """``frames`` add to the rows that the bundle was calibrated on, and replace those of the same shape.

    Fits that get no new row stay as they are, unless ``refit``.
    """
    old, plain = Calibration.of(bundle), TrialModel(KernelPredictor(uncalibrated(bundle)))
    dropped: Counter[str] = Counter()
    stored, work = dict(old.rows), []
    for op in dict.fromkeys([*frames, *old.rows] if refit else frames):
        new = usable(op, frames.get(op, measurements.empty(op)), dropped)
        new = with_backends(op, new, lambda rows: usual_backend(old, plain, rows))
        touched = {rows.key for rows in observed_in(op, new)}
        frame = merged(op, measurements.from_rows(op, old.rows.get(op, [])), new, dropped)
        stored[op] = stored_rows(op, frame)
        work += [
            (rows, rows.key in touched) for rows in observed_in(op, frame) if refit or rows.key in touched
        ]
    report.warnings += [
        Notice("rows_left_out", f"Left out {counted(n, 'row')}: {rule}.") for rule, n in dropped.items() if n
    ]
    if not (work or (refit and PART.name in bundle.parts)):
        return bundle
    if (count := sum(is_new for _, is_new in work)) > MOST_FITS:
        raise InputError(
            "from",
            f"The rows cover {count} kinds of kernel, GPU and library, and one run calibrates up to "
            f"{MOST_FITS}. Split them, or give them to `gpucast train`.",
            "too_large",
        )
    fits = {fit.key: fit for fit in old.fits if not refit}
    for rows, is_new in work:
        fits[rows.key] = _fit(plain, rows)
        if is_new:
            _cross_validate(plain, rows, report)
    shares = old.carried_shares if old.fits and not refit else carried_shares()
    return replace(old, fits=list(fits.values()), carried_shares=shares, rows=stored).stored_in(bundle)


def priors_for(plain: TrialModel, rows: Observed) -> tuple[Prior, Prior]:
    """Of runtime and of power."""
    evidence = plain.route(rows).evidence
    op, family = rows.kind.op, evidence.family.name
    return prior_for(op, family, case_of(rows.gpu, evidence)), prior_for(op, family, POWER)


def usual_backend(old: Calibration, plain: TrialModel, rows: Observed) -> str:
    return old.usual_backend(*rows.key[:2], plain.route(rows).evidence.nearest.backend)


def _fit(plain: TrialModel, rows: Observed) -> KernelFit:
    route, (runtime, power) = plain.route(rows), priors_for(plain, rows)
    model = plain.fitted(rows, runtime, power)
    corrections = {"runtime": model.runtime}
    if has_power(rows).any():
        corrections["power"] = model.power
    setting = route.program.context.setting
    extents = kernel_of(rows.kind, rows.sizes.T).schedule(setting.dtype, setting.hardware).extents
    key, subject, backend = rows.key
    return KernelFit(
        gpu_key=key,
        subject=subject,
        backend=backend,
        rows=len(rows),
        own=route.evidence.own,
        known_backend=route.evidence.nearest.backend == backend,
        extents={name: (float(np.min(values)), float(np.max(values))) for name, values in extents.items()},
        corrections=corrections,
    )


def _cross_validate(plain: TrialModel, rows: Observed, report: CalibrationReport) -> None:
    def errors(model: TrialModel, part: Observed) -> Floats:
        predicted, power_w = model.predict(part), np.where(has_power(part), part.power_w, np.nan)
        return log_errors([predicted.reading(name) for name in _READINGS], [part.runtime_ms, power_w])

    name, priors, before = _name(rows), priors_for(plain, rows), errors(plain, rows)
    folds = np.random.default_rng(0).permutation(len(rows))
    folds %= len(rows) if len(rows) <= _MOST_LEFT_OUT_ALONE else _FOLDS
    after = before * np.nan
    if len(rows) > 1:
        after = held_out(
            lambda kept, out: errors(plain.fitted(rows.take(kept), *priors), rows.take(out)), folds
        )
    for reading, old, new in zip(_READINGS, before, after, strict=True):
        if count := np.isfinite(old).sum():
            gain = Improvement.of(name, reading, old, new if count > 1 else new * np.nan)
            report.improvements.append(gain)
            if (gain.after or 0) > _WORSE * gain.before + _NEGLIGIBLE:
                text = (
                    f"{name}: the rows do not predict one another's {reading}, so answers may be worse than "
                    "with no calibration. Check the rows, or measure more."
                )
                report.warnings.append(Notice("rows_disagree", text))
    report.warnings += [notice.about(name) for notice in _doubts(rows, before[0], after[0])]


def _doubts(rows: Observed, before: Floats, after: Floats) -> Iterator[Notice]:
    """From the log errors of the rows' runtimes."""
    if not 1 / _WILD < (ratio := np.median(np.exp(before))) < _WILD:
        text = f"the rows take {ratio:.3g} times what was predicted. Check their unit and their GPU."
        yield Notice("suspect_row", text)
    wild = np.flatnonzero((np.abs(after) > np.log(_WILD)) & (len(rows) > 2))
    for row in wild[:_WILD_ROWS_NAMED]:
        fields = zip(fields_of(rows.kind).values(), rows.sizes[row], strict=True)
        sizes = ", ".join(f"{it.name} {size:.0f}" for it, size in fields if it.required and not it.choices)
        text = f"the row with {sizes} takes {np.exp(after[row]):.3g} times what the others predict. Check it."
        yield Notice("suspect_row", text)
    if rows.kind.op == "moe" and len(rows) < _LEAST_MOE_ROWS:
        yield Notice(
            "few_rows", f"MoE kernels are erratic, and a few rows can mislead. Measure {_LEAST_MOE_ROWS}."
        )
    if (rows.cap_w > 0).any() or (rows.clock_mhz > 0).any():
        yield Notice(
            "throttled", "rows had a cap or a locked clock. Answers have one only if the query gives it too."
        )
    if any(conditions.eager for conditions, _ in rows.by_conditions()):
        yield Notice("eager_timing", "eager timings include the launch, which was estimated and taken off.")


def _name(rows: Observed) -> str:
    """Such as ``bf16 attention-decode with torch on l40s``."""
    kind = rows.kind
    kernel = kind.family(rows.dtype, rows.variant).removesuffix(f"-{rows.dtype}")
    for spec, code in zip(fields_of(kind).values(), rows.sizes[0], strict=True):
        word = spec.choices[int(code)] if spec.choices and spec.name in kind.variant_name else ""
        if word not in (rows.dtype, "fp16") and word not in kernel:
            kernel += f" ({spec.name} {word})"
    return f"{rows.dtype} " * kind.computes + f"{kernel} with {rows.backend} on {rows.gpu.name}"
