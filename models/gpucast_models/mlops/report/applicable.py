"""How wrong an answer is likely to be, for one GPU and one kind of work, from a bundle's stored scores."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypedDict

from gpucast_data.gpus import Gpu, catalogue
from gpucast_data.kernels import KERNELS
from gpucast_models.bundle.storage import Bundle
from gpucast_models.mlops.report.content import ALL
from gpucast_models.mlops.report.overview import TITLES, ErrorFigures, error_figures
from gpucast_models.workloads.registry import WORKLOADS

_OTHER_LAB = "another lab's measurements"
_SPLITS = {"unseen_lab": _OTHER_LAB, "unseen_groups": "models that were held out"}
_CALIBRATE = "A few runs of your own narrow it: see `gpucast calibrate`."
# Work that has no scores of its own: the part whose scores are the nearest, and why.
_STAND_INS = {
    "mlir": (
        "pytorch",
        "No MLIR program has been timed. These figures are of PyTorch's graphs of like work.",
    ),
    "fleet": (
        "llm_inference",
        "No planned fleet has been run. A plan rests on serving's predictions, so these are their figures.",
    ),
}
_FEW_ROWS = 50
_PARTS = ("llm_inference", "llm_training", "pytorch")
KINDS_OF_WORK = tuple(dict.fromkeys((*_PARTS, *_STAND_INS, *WORKLOADS, *KERNELS)))


class Figure(ErrorFigures):
    measure: str
    against: Annotated[str, "What it was scored on."]
    gpu: Annotated[str | None, "Where those were measured. Null for all GPUs together."]


class Applicable(TypedDict):
    gpu: str
    workload: str
    scored_as: Annotated[str, "The work that the figures are of. It differs where this has none of its own."]
    figures: Annotated[list[Figure], "The one that applies best comes first."]
    notes: list[str]


def applicable(bundle: Bundle, gpu: Gpu, workload: str) -> Applicable:
    """Another lab's measurements come before our own, and this GPU's before those of all GPUs."""
    part, why = _STAND_INS.get(workload, (workload, ""))
    names = _own_and_twins(gpu)
    if workload in KERNELS:
        figures = list(_of_kernel(bundle, names, workload))
    else:
        figures = list(_of_part(_scores(bundle, part), names))
    notes = [why] * bool(why)
    if not figures:
        notes = ["This model stores no score by GPU for such work. Go by each answer's interval."]
    elif not any(figure["gpu"] for figure in figures):
        notes.append(f"None of these runs was on {gpu.name}, so its error may well be larger. {_CALIBRATE}")
    elif twin := next((it["gpu"] for it in figures if it["gpu"] not in (None, gpu.name)), None):
        notes.append(f"{twin} stands in for {gpu.name}, as it has the same chip.")
    if figures and (rows := figures[0]["rows"]) and rows < _FEW_ROWS:
        notes.append(f"It rests on only {rows:g} measurements.")
    return {"gpu": gpu.name, "workload": workload, "scored_as": part, "figures": figures, "notes": notes}


def _own_and_twins(gpu: Gpu) -> list[str]:
    """A slice has its parent's chip, but has not been measured."""
    twins = (it.name for it in catalogue().values() if it.twin_group == gpu.twin_group and not gpu.parent)
    return [gpu.name, *twins]


def _scores(bundle: Bundle, part: str) -> Mapping[str, Any]:
    return bundle.parts[part].scores if part in bundle.parts else {}


def _figure(measure: str, against: str, by_gpu: Mapping[str, Any], names: list[str]) -> Iterator[Figure]:
    """That of the first of ``names`` that has one."""
    if name := next((name for name in names if name in by_gpu), None):
        figures = error_figures(by_gpu[name])
        yield Figure(measure=measure, against=against, gpu=None if name == ALL else name, **figures)


def _of_kernel(bundle: Bundle, names: list[str], op: str) -> Iterator[Figure]:
    def learned(split: str) -> dict[str, Any]:
        wanted = {"split": split, "target": "runtime", "op": op, "dtype": ALL}.items()
        return {row["gpu"]: row for row in bundle.scores.get("groups", []) if wanted <= row.items()}

    labs, power = _scores(bundle, "labs").get("by_gpu", {}).get(op, {}), _scores(bundle, "power")
    own = list(
        _figure(
            "Runtime", "unseen shapes, from the lab that it learned from", learned("unseen_shapes"), names
        )
    )
    if any(name in labs for name in names):
        yield from _figure("Runtime", _OTHER_LAB, labs, names)
    else:
        others = list(_figure("Runtime", _OTHER_LAB, labs, [ALL]))
        if not own:
            others += _figure("Runtime", "GPUs that were left out of training", learned("unseen_gpu"), [ALL])
        yield from sorted(others, key=lambda figure: figure["mean"] or 0, reverse=True)
    yield from own
    yield from _figure(
        "Power", "GPUs that were left out of training", power.get("unseen_gpu", {}).get(op, {}), [*names, ALL]
    )


def _of_part(scores: Mapping[str, Any], names: list[str]) -> Iterator[Figure]:
    against = _SPLITS.get(scores.get("by_gpu_split", ""), "runs that were held out")
    by_measure = scores.get("by_gpu", {})
    for measure in sorted(by_measure, key=lambda name: (name != "tpot_ms", [*TITLES, name].index(name))):
        yield from _figure(TITLES.get(measure, measure), against, by_measure[measure], [*names, ALL])
