"""Bring a bundle from an earlier release up to today's formulas, in memory. Its files stay as they are."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from gpucast_data.kernels import KERNELS
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_models.bundle.power import PART as POWER
from gpucast_models.bundle.storage import KERNEL_METHODS, SHIPPED, Bundle, fingerprints, load_bundle
from gpucast_models.kernels.corrections.stored import PART as CALIBRATION
from gpucast_models.kernels.other_labs import PART as LABS
from gpucast_models.learning.parts import PARTS

# The fingerprints of what 0.1.0 shipped, as its bundles do not say what they copied.
_FIRST_RELEASE = Path(__file__).with_name("shipped-0.1.0.json")


def up_to_date(bundle: Bundle) -> Bundle:
    """Today's shipped models replace what other formulas fitted, and copies of earlier shipped ones.

    A calibration is then fitted again from the rows that it keeps.
    """
    outdated = _fitted_for_earlier_formulas(bundle)
    shipped = load_bundle(SHIPPED)
    own, todays = fingerprints(bundle), fingerprints(shipped)
    copies = _copies(bundle, own)
    stale = {name for name in copies if name in todays and own.get(name) != todays[name]} | outdated
    if had_power_forests := "power.npz" in bundle.digests:
        stale |= {POWER.name, LABS.name}
    if not stale:
        return replace(bundle, methods=KERNEL_METHODS)

    new = _with_shipped(bundle, shipped, stale - {CALIBRATION.name})
    notices: dict[str, list[Notice]] = {}
    for name in sorted(outdated - copies - {CALIBRATION.name}):
        subject = bundle.families[name].op if name in bundle.families else name
        for op in next((spec.ops for spec in PARTS if spec.name == name), ()) or (subject,):
            notices[op] = [_replaced(subject)]
    for family in (bundle.families[name] for name in bundle.families.keys() - copies if had_power_forests):
        if any(name.startswith("power ") for name in family.forests):
            notices.setdefault(family.op, [_replaced(f"the power of {family.op}")])
    if CALIBRATION.name in new.parts:
        from gpucast_data.readers.measurements import Measured
        from gpucast_models.learning.calibrate import calibrate

        new, report = calibrate(new, Measured(), refit=True)
        for op, notice in report.not_refitted:
            notices.setdefault(op, []).append(notice)
    return replace(new, version=bundle.version, upgrade_notices=notices)


def _fitted_for_earlier_formulas(bundle: Bundle) -> set[str]:
    """The names of such families and parts. A bundle for later formulas is refused."""
    todays = KERNEL_METHODS | {spec.name: spec.method for spec in (*PARTS, CALIBRATION)}
    if any(method > todays.get(name, 1) for name, method in bundle.methods.items()):
        message = f"The bundle {bundle.version} is for a later release's formulas. Upgrade gpucast."
        raise InputError("model", message, "newer_format")
    earlier = {name for name, method in todays.items() if bundle.methods.get(name, 1) < method}
    families = bundle.families.items() if earlier & KERNELS.keys() else ()
    return {name for name, family in families if family.op in earlier} | (earlier & bundle.parts.keys())


def _copies(bundle: Bundle, own: dict[str, str]) -> set[str]:
    if bundle.copies is not None:
        return set(bundle.copies)
    return {name for name, _ in own.items() & json.loads(_FIRST_RELEASE.read_bytes()).items()}


def _with_shipped(bundle: Bundle, shipped: Bundle, names: Collection[str]) -> Bundle:
    """With the shipped models of these names, and their scores. One that is not shipped is left out."""
    kept = {name: bundle.families[name] for name in bundle.families if name not in names}
    families = {name: shipped.families[name] for name in shipped.families if name in names}
    parts = {name: part for name, part in bundle.parts.items() if name not in names}
    parts |= {name: part for name, part in shipped.parts.items() if name in names}
    # 0.1.0 wrote its PyTorch calibrations into this part, and kept no runs to fit them from again.
    if (earlier := bundle.parts.get("pytorch")) and (own := earlier.data.get("calibrated")):
        parts["pytorch"] = replace(parts["pytorch"], data={**parts["pytorch"].data, "calibrated": own})
    new = replace(bundle, families=kept | families, parts=parts, methods=KERNEL_METHODS)
    if not kept:
        return replace(new, scores=shipped.scores)
    ops = {family.op for family in families.values()} - {family.op for family in kept.values()}
    scores = {
        key: [one for one in bundle.scores.get(key, []) if one["op"] not in ops]
        + [one for one in shipped.scores[key] if one["op"] in ops]
        for key in ("groups", "histograms")
    }
    # Format 1 kept the scores of its power forests here.
    scores = {key: [one for one in found if one["target"] != "power"] for key, found in scores.items()}
    return replace(new, scores={**bundle.scores, **scores})


def _replaced(subject: str) -> Notice:
    return Notice(
        "part_replaced",
        f"This bundle's model of {subject} was fitted for earlier formulas, so the shipped one answers. "
        "To fit your own again, run `gpucast train --data PATH --model BUNDLE`.",
    )
