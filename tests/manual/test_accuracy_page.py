"""Each score of the shipped bundle stands in its own row and column of docs/accuracy.md."""

import re

import pytest

from gpucast_models.bundle.storage import SHIPPED, load_bundle
from tests.manual.pages import text_of

ERRORS = {"mean": "mean", "median": "median", "coverage": "coverage"}
KERNEL_ERRORS = ERRORS | {"90th percentile": "p90", "rows": "rows"}
BASELINES = {"random forest": "forest_mean"}
POWER = {
    "unseen_gpu": ("unseen GPU", ["gemm", "attention", "mla", "moe", "whole job"]),
    "unseen_gpu_low_answers": ("answers under 70%", ["gemm", "attention"]),
    "unseen_gpu_below_the_limit": ("readings under 90%", ["gemm"]),
    "unseen_gpu_all_readings": ("untrusted", ["gemm"]),
    "unseen_shapes": ("unseen shapes", ["gemm"]),
}
SERVING_READINGS = {
    "tpot_ms": "TPOT",
    "output_tokens_per_s": "Throughput",
    "ttft_ms": "TTFT",
    "power_w": "Power",
}
TRAINING_READINGS = {"runtime_ms": "Step time", "unseen_labs": "Unseen lab", "memory_bytes": "Peak memory"}
SOURCES = {
    "aiconfigurator": "AIConfigurator's runs",
    "inferencemax": "InferenceMAX",
    "inferencex": "InferenceX",
    "pipeweave": "PipeWeave",
    "cloudrift": "CloudRift",
    "gpustack": "GPUStack",
    "llm-d": "llm-d",
    "llm-foundry": "llm-foundry",
    "megatron-bridge": "Megatron-Bridge",
    "torchtitan": "torchtitan",
    "fms-acceleration": "IBM's fine-tuning",
    "ultrascale": "Ultra-Scale Playbook",
}
NETWORKS = {
    "kernelbench": "KernelBench, eager",
    "kernelbench over 1 ms": "Its calls over 1 ms",
    "kernelbench_compiled": "KernelBench, compiled",
    "timm_compiled": "timm, compiled",
    "neusight": "NeuSight's models",
    "neusight inference": "Those in inference",
    "neusight training": "Those in training",
    "timm_inference rtx-3090": "timm inference, RTX 3090",
    "timm_inference rtx-4090": "timm inference, RTX 4090",
    "timm_training": "timm training",
    "energaizer": "EnergAIzer's runtimes",
}


def rows_in(page):
    """Each table row's place, and its cells by column.

    A place is the heading, the first column's name, the bold row that it stands under, and its own name.
    """
    heading, columns, group = "", [], ""
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            heading, columns = line.lstrip("# ") if line.startswith("#") else heading, []
        elif not columns:
            columns, group = cells, ""
        elif not line.startswith("|-"):
            name = cells[0].replace("**", "")
            group = name if cells[0].startswith("**") else group
            yield (heading, columns[0], group, name), dict(zip(columns, cells, strict=True))


def stored_scores(bundle):
    """How each row's place begins, the row's scores, and the score that each column holds."""
    for op, by_gpu in bundle.parts["labs"].scores["by_gpu"].items():
        yield ("Another lab", "unseen lab", "", op), by_gpu["all"], KERNEL_ERRORS
    for group in bundle.scores["groups"]:
        split = {"unseen_shapes": "unseen shapes", "unseen_gpu": "unseen GPU"}.get(group["split"])
        if split and (group["target"], group["dtype"], group["gpu"]) == ("runtime", "all", "all"):
            yield ("Runtime", split, "", group["op"]), group, KERNEL_ERRORS | BASELINES
    power = bundle.parts["power"].scores
    for key, (title, ops) in POWER.items():
        for op in ops:
            scores = power[key][op]
            yield ("Power", "", "", f"{op}, {title}"), scores.get("all", scores), KERNEL_ERRORS
    serving, training, pytorch, compiled = (
        bundle.parts[name].scores for name in ("llm_inference", "llm_training", "pytorch", "compiled")
    )
    counted = ERRORS | {"rows": "rows"}
    for reading, title in SERVING_READINGS.items():
        for key, scores in serving["unseen_groups"][reading].items():
            if reading == "tpot_ms" or key in ("all", "with the faulty runs"):
                name = title if key == "all" else SOURCES.get(key, key[0].upper() + key[1:])
                place = ("Serving", "", title, name)
                yield place, scores, {"rows": "rows", "unseen group, median": "median", "its mean": "mean"}
                if reading in serving["unseen_lab"]:
                    yield place, serving["unseen_lab"][reading][key], counted
    for reading, title in TRAINING_READINGS.items():
        for scores in training[reading]:
            yield ("LLM training", "", "", f"{title}, {SOURCES[scores['source']]}"), scores, counted
    for key, name in NETWORKS.items():
        place, splits = ("PyTorch", "", "", name), pytorch["runtime"]
        yield place, splits["unseen_networks"][key], ERRORS | {"runs": "runs"}
        yield place, splits["unseen_networks_and_gpu"][key], {"unseen GPU": "median"}
        yield (
            place,
            splits["unseen_networks_and_lab"][key],
            {"unseen lab": "median", "its coverage": "coverage"},
        )
    shipped = {"shipped, on features": "mean", "median": "median", "coverage": "coverage"}
    for compiler, name in (("iree", "IREE"), ("triton", "Triton")):
        for key, title in (("registers",) * 2, ("instructions",) * 2, ("shared_bytes", "shared memory")):
            yield (
                ("Compiled kernels", "", "", f"{title.capitalize()}, {name}"),
                compiled[compiler][key],
                shipped,
            )


def wrong_figures(bundle, page):
    rows, wrong = list(rows_in(page)), []
    for place, scores, keys in stored_scores(bundle):
        cells = next((cells for found, cells in rows if all(map(str.startswith, found, place))), {})
        for column, key in keys.items():
            figure = re.match(r"\d[\d,]*(\.\d+)?", cells.get(column, ""))
            stored = scores[key] if key in ("rows", "runs") else 100 * scores[key]
            # Scores are stored rounded, so one that ends in 5 may have been printed either way.
            if not figure or abs(float(figure[0].replace(",", "")) - stored) > 0.0501:
                wrong.append(
                    f"{' / '.join(filter(None, place))}, {column}: {stored:g}, not {cells.get(column)}"
                )
    return wrong


@pytest.fixture(scope="module")
def bundle():
    return load_bundle(SHIPPED)


def test_the_published_figures_are_the_shipped_bundles(bundle):
    page = text_of("docs/accuracy.md")
    assert bundle.version in page
    assert wrong_figures(bundle, page) == []


def test_a_figure_in_the_wrong_row_or_column_is_found(bundle):
    page = text_of("docs/accuracy.md")
    other_columns = page.replace("| mean | median |", "| median | mean |")
    other_rows = (
        page.replace("| conv |", "| ? |").replace("| norm |", "| conv |").replace("| ? |", "| norm |")
    )
    assert any(
        line.startswith("Runtime / unseen GPU / moe, mean") for line in wrong_figures(bundle, other_columns)
    )
    assert any(
        line.startswith("Runtime / unseen GPU / conv, mean") for line in wrong_figures(bundle, other_rows)
    )
