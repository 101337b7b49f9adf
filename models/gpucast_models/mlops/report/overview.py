"""A bundle's stored scores as rows of one shape, those of its parts included."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypedDict

from gpucast_models.bundle.storage import Bundle
from gpucast_models.mlops.report.content import ALL, SPLITS, Report

_PARTS = {
    "power": (
        "Kernels' power",
        "Against readings that can be trusted, given the time that each kernel took.",
    ),
    "labs": ("Kernels in other labs", "Against labs whose measurements the kernels never learned from."),
    "llm_inference": ("LLM serving", "Against other labs' benchmarks."),
    "llm_training": ("LLM training", "Against published runs, with (model, GPU) groups held out whole."),
    "pytorch": ("PyTorch models", "Against whole steps of networks."),
    "compiled": ("Compiled kernels", "Against what the compilers gave for programs that were held out."),
}
# Keys of a part's scores that do not explain themselves, in the order shown.
TITLES = {
    "unseen_gpu": "Unseen GPU",
    "unseen_gpu_below_the_limit": "Unseen GPU, where the reading is below 90% of the limit",
    "unseen_gpu_all_readings": "Unseen GPU, with the readings that were set aside",
    "your_gpus": "Unseen shapes, on the GPUs that you measured",
    "unseen_groups": "A model on a GPU, held out whole",
    "unseen_lab": "A lab held out whole",
    "three_runs_of_the_group": "After calibrating on three runs of that model and GPU",
    "three_runs_of_the_deployment": "After calibrating on three runs of that very deployment",
    "runtime_ms": "Time of a step",
    "runtime": "Runtime",
    "memory_bytes": "Memory",
    "unseen_labs": "Time of a step, with a lab and its framework held out",
    "iree": "IREE",
    "ttft_ms": "Time to the first token",
    "tpot_ms": "Time per token",
    "output_tokens_per_s": "Tokens a second",
    "power_w": "Power",
    "unseen_networks": "Unseen networks",
    "unseen_networks_and_gpu": "Unseen networks and GPU",
    "unseen_networks_outside_clock_sweep": "Unseen networks, outside the clock sweep",
    "new_gpu": "A new GPU",
    "before": "before calibrating",
    "after": "after calibrating",
    "by_gpu": "By GPU",
    "by_series": "Unseen networks, by series",
    "always_the_limit": "For comparison: the power limit, whatever the work",
    "kernels_alone": "For comparison: kernels summed, uncorrected",
    "neusight_itself": "For comparison: NeuSight's own predictions",
}


class ErrorFigures(TypedDict):
    rows: float | None
    mean: float | None
    median: float | None
    p90: float | None
    coverage: float | None


class KernelScoreRow(ErrorFigures):
    split: str
    target: str
    op: str
    dtype: str
    gpu: str


class PartScoreRow(ErrorFigures):
    path: list[str]
    is_detail: bool


class ScoreSection(TypedDict):
    title: str
    rows: list[PartScoreRow]


class Explained(TypedDict):
    name: str
    title: str
    meaning: str


class PartOverview(Explained):
    sections: list[ScoreSection]
    stored: Mapping[str, object]


class AccuracyOverview(TypedDict):
    model_version: str
    note: str
    splits: list[Explained]
    kernels: list[KernelScoreRow]
    parts: list[PartOverview]


def accuracy_overview(bundle: Bundle) -> AccuracyOverview:
    names = _in_order(_PARTS, bundle.parts)
    return {
        "model_version": bundle.version,
        "note": Report.of_training(bundle).note,
        "splits": [{"name": name, "title": title, "meaning": text} for name, (title, text) in SPLITS.items()],
        "kernels": bundle.scores.get("groups", []),
        "parts": [part_overview(name, scores) for name in names if (scores := bundle.parts[name].scores)],
    }


def _in_order(first: Iterable[str], keys: Collection[str]) -> list[str]:
    return [key for key in dict.fromkeys((*first, *keys)) if key in keys]


def part_overview(name: str, scores: Mapping[str, Any]) -> PartOverview:
    title, meaning = _PARTS.get(name, (name, ""))
    sections: list[ScoreSection] = [
        {"title": TITLES.get(key, key.replace("_", " ").capitalize()), "rows": rows}
        for key in _in_order(TITLES, scores)
        if (rows := list(_rows(scores[key], [], is_detail=False)))
    ]
    return {"name": name, "title": title, "meaning": meaning, "sections": sections, "stored": scores}


def error_figures(scores: Mapping[str, Any]) -> ErrorFigures:
    return {
        "rows": scores.get("rows", scores.get("runs")),
        "mean": scores["mean"],
        "median": scores.get("median"),
        "p90": scores.get("p90"),
        "coverage": scores.get("coverage", scores.get("covered")),
    }


def _rows(scores: object, path: list[str], *, is_detail: bool) -> Iterator[PartScoreRow]:
    """Whatever has a mean error is a row. One that stands beside a row for all is a detail of that."""
    if isinstance(scores, list):
        for item in scores:
            source = [item["source"]] if isinstance(item, Mapping) and "source" in item else []
            yield from _rows(item, path + source, is_detail=is_detail)
    elif isinstance(scores, Mapping) and "mean" in scores:
        yield PartScoreRow(path=path, is_detail=is_detail, **error_figures(scores))
    elif isinstance(scores, Mapping):
        if ALL in scores:
            yield from _rows(scores[ALL], path, is_detail=is_detail)
        for key in _in_order(TITLES, scores):
            if key != ALL:
                yield from _rows(
                    scores[key], [*path, TITLES.get(key, key)], is_detail=is_detail or ALL in scores
                )
