"""``gpucast compare``: variants of an MLIR program, or LLMs, GPUs and precisions, side by side."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from gpucast.cli.options import JsonOption, ModelOption, PricesOption, local_predictor
from gpucast.cli.output import print_json, print_rows, print_table, print_warning
from gpucast.cli.predict_mlir import MLIR_SUBJECT
from gpucast.cli.query_commands import LLM_SUBJECT, USUAL_LENGTHS, add_field_options
from gpucast.cli.setups import DeadlineOption, TpotOption, TtftOption, setup_cells
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.cells import field_value
from gpucast_data.io.flattening import Row
from gpucast_data.io.formatting import cell_text, first_few, price_origin
from gpucast_data.io.outputs import write_output
from gpucast_data.schema.answers import PriceUsed, failed
from gpucast_data.schema.errors import InputError, shown
from gpucast_models.workloads.registry import OPS
from gpucast_planner.answers.rankings import ComparedVariant

MAX_COMBINATIONS = 256
_SUBJECTS = {"mlir": MLIR_SUBJECT, "llm_training": LLM_SUBJECT, "llm_inference": LLM_SUBJECT}
_FIELDS = {
    name: field
    for op, subject in _SUBJECTS.items()
    for name, field in OPS.fields(op).items()
    if name not in subject.fields
}
_REPEATABLE = ("dtype", "kv_dtype", "backend", "tp", "concurrency", "power_limit_w")
# For each op, what it can be ranked by. The first is the default, unless there is a load.
_SHOWN = {
    "mlir": ("runtime", "energy", "memory"),
    "llm_inference": ("throughput", "ttft", "tpot", "energy_per_token", "cost"),
    "llm_training": ("cost", "runtime", "energy", "memory"),
}
# With one of these, the question is what a load costs.
_LOADS = ("concurrency", "rate_rps", "seq_len")
_OF_SERVING = ("output_tokens_per_s", "ttft_ms", "tpot_ms")
# Among more rows than this, only the first has its own warnings shown.
_FEW_ROWS = 4
_LABELS = {
    "output_tokens_per_s": "tokens a second",
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "joules_per_token": "joules a token",
    "usd_per_million_tokens": "$ a million, all in",
    "runtime_ms": "runtime ms",
    "energy_j": "joules",
    "memory_bytes": "memory bytes",
}
_MLIR_SUFFIXES = (".mlir", ".mlirbc", ".bc", ".stablehlo", ".mhlo", ".hlo", ".tosa", ".ttir", ".txt")
_IMAGE_FORMATS = ("png", "svg", "pdf")
_BY_HELP = " ".join(f"For {op}: {', '.join(names)}." for op, names in _SHOWN.items())


def compare(
    subjects: Annotated[
        list[str], typer.Argument(metavar="FILE.mlir...|MODEL...", help="MLIR files, or LLMs.")
    ],
    named_gpus: Annotated[
        list[str] | None,
        typer.Option(
            "--gpu", metavar="NAME|FILE", help="A GPU. With a load, by default each that has a price."
        ),
    ] = None,
    ttft_ms: TtftOption = None,
    tpot_ms: TpotOption = None,
    deadline_days: DeadlineOption = None,
    by: Annotated[str | None, typer.Option(metavar="MEASURE", help=_BY_HELP)] = None,
    image: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png, .svg or .pdf.")
    ] = None,
    prices: PricesOption = None,
    as_json: JsonOption = False,
    bundle: ModelOption = None,
    **given: Any,
) -> None:
    """Find which GPU, how many and at what cost for an LLM, or rank variants of an MLIR program.

    Without --tp, each GPU gets the setup that carries the whole load for the least cost. The load is
    --concurrency or --rate-rps for serving, and --seq-len for training. --gpu, --dtype, --kv-dtype,
    --backend, --tp, --concurrency and --power-limit-w can be repeated, and every combination is predicted.

    \b
    Examples:
      gpucast compare meta-llama/Llama-3.1-70B --concurrency 32 --tpot-ms 50
      gpucast compare Qwen/Qwen3-8B --seq-len 4096 --train-tokens 1e10 --deadline-days 7
      gpucast compare Qwen/Qwen3-32B --gpu h100-sxm --gpu l40s --dtype bf16 --dtype fp8 --plot gpus.png
      gpucast compare tiled.mlir naive.mlir --gpu h100-sxm
    """
    from gpucast_planner.ranking.candidates import Candidate
    from gpucast_planner.ranking.comparison import compare_variants, measure_of
    from gpucast_planner.ranking.setups import read_goal

    op = _op_of(subjects, given)
    goal = read_goal({"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "deadline_days": deadline_days})
    has_load = op != "mlir" and (any(given[name] for name in _LOADS) or ttft_ms or tpot_ms)
    by = by or ("cost" if has_load and not given["tp"] else _SHOWN[op][0])
    if by not in _SHOWN[op]:
        raise InputError("by", f"--by must be one of {', '.join(_SHOWN[op])} here, got {shown(by)}.")
    if image and image.suffix[1:].lower() not in _IMAGE_FORMATS:
        raise InputError("plot", f"--plot must end in .{', .'.join(_IMAGE_FORMATS)}.")
    if op == "llm_inference":
        given |= {name: given[name] or usual for name, usual in USUAL_LENGTHS.items()}
    if not (named_gpus or has_load or op == "llm_training"):
        load = " Or give a load, such as --concurrency 32, to try every GPU." * (op != "mlir")
        raise InputError(
            "gpu", f"--gpu is required: a name such as h100, or a spec sheet.{load}", "missing_field"
        )
    predictor = local_predictor(bundle, prices)
    gpus = named_gpus or list(predictor.prices.by_gpu)
    trials = []
    for label, query in _queries(op, subjects, gpus, given).items():
        price = query.pop("usd_per_gpu_hour", None) if op != "mlir" else None
        price = None if price is None else _FIELDS["usd_per_gpu_hour"].check(price)
        trials.append((query, Candidate(name=label, gpu=query.pop("gpu"), usd_per_gpu_hour=price)))
    entries = compare_variants(trials, by, goal, predictor)
    names = list(dict.fromkeys(measure_of(name, op).field for name in (by, *_SHOWN[op])))
    if as_json:
        print_json(entries)
    else:
        _print(entries, [it for it in names if op == "mlir" or it in (names[0], *_OF_SERVING)], by)
    if image:
        from gpucast_planner.export.comparison_plot import comparison_plot

        if not (ranked := {it["label"]: it["answer"] for it in entries if it["rank"]}):
            raise InputError("plot", f"There is nothing to plot: no candidate fits and has {names[0]}.")
        write_output(image, comparison_plot(ranked, names, image.suffix[1:].lower()), "plot")
    if named_gpus and any(failed(entry["answer"]) for entry in entries):
        raise typer.Exit(1)


def _op_of(subjects: Sequence[str], given: Mapping[str, Any]) -> str:
    if any(Path(name).suffix.lower() in _MLIR_SUFFIXES for name in subjects):
        return "mlir"
    own = OPS.fields("llm_training").keys() - OPS.fields("llm_inference").keys()
    return "llm_training" if any(given[name] is not None for name in own) else "llm_inference"


def _queries(
    op: str, subjects: Sequence[str], gpus: Sequence[str], given: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """A query for each combination, by a label that names what differs between them."""
    axes: list[Mapping[str, Mapping[str, object]]] = [
        {name: _SUBJECTS[op].read(name) for name in subjects},
        {name: {"gpu": gpu_value(name)} for name in gpus},
        *(
            {
                f"{name}={text}": {name: field_value(field, text)}
                for text in (texts if name in _REPEATABLE else [texts])
            }
            for name, field in _FIELDS.items()
            if (texts := given[name]) not in (None, [])
        ),
    ]
    if math.prod(map(len, axes)) > MAX_COMBINATIONS:
        message = f"That is more than {MAX_COMBINATIONS} combinations. Use `gpucast predict --input`."
        raise InputError("gpu", message, "too_large")
    queries = {}
    for labels in product(*axes):
        chosen = list(zip(axes, labels, strict=True))
        label = " ".join(label for axis, label in chosen if len(axis) > 1) or labels[0]
        queries[label] = {"op": op} | {
            name: value for axis, label in chosen for name, value in axis[label].items()
        }
    return queries


def _print(entries: Sequence[ComparedVariant], names: Sequence[str], by: str) -> None:
    answers = {it["label"]: it["answer"] for it in entries if not it["obstacle"] and not failed(it["answer"])}
    if entries[0]["rank"] and (setup := entries[0]["setup"]):
        print_table([(f"{'Cheapest' if by == 'cost' else f'Best by {by}'}: {setup['summary']}",), ("",)])
    rows = [
        {"rank": it["rank"], "": it["label"], **setup_cells(it["setup"]), **_cells(it["answer"], names)}
        for it in entries
        if it["label"] in answers
    ]
    print_rows(rows or [{"": "None of these can run it."}])
    print()
    best = entries[0]
    if rivals := best["indistinguishable_from"]:
        print_table([(f"The 90% intervals cannot tell {best['label']} from {first_few(rivals, 4)}.",)])
    elif best["rank"] and len(entries) > 1 and entries[1]["rank"]:
        print_table([(f"{best['label']} is ahead: its 90% interval is clear of all the others.",)])
    prices = {
        one["gpu"]: price for one in answers.values() if (price := cast(PriceUsed | None, one.get("price")))
    }
    origins = defaultdict(list)
    for gpu, price in prices.items():
        origins[price_origin(price)].append(f"{gpu} {price['usd_per_gpu_hour']:g}")
    for origin, each in origins.items():
        print_table([(f"Dollars a GPU-hour ({origin}): {', '.join(each)}.",)])
    warned: dict[str, list[str]] = {}
    for label, answer in answers.items():
        for sentence in answer["warnings"]:
            warned.setdefault(sentence, []).append(label)
    for sentence, labels in warned.items():
        if len(answers) <= _FEW_ROWS or best["label"] in labels:
            print_warning(sentence if len(labels) == len(answers) else f"{first_few(labels, 4)}: {sentence}")
    for entry in entries:
        if entry["obstacle"]:
            print_warning(
                f"{entry['label']}{' has no answer' * failed(entry['answer'])}: {entry['obstacle']}"
            )


def _cells(answer: Mapping[str, Any], names: Sequence[str]) -> Row:
    first, *others = ((_LABELS[name], answer[name]) for name in names)
    ends = dict.fromkeys(cell_text(first[1][end]) for end in ("low", "high") if first[1])
    share = answer["speed_of_light_ms"] / (answer["runtime_ms"]["value"] or 1)
    return {
        first[0]: first[1] and first[1]["value"],
        "90% interval": " to ".join(ends) if len(ends) > 1 else None,
        **{label: estimate and estimate["value"] for label, estimate in others},
        "of speed of light": f"{share:.0%}" if answer["op"] == "mlir" else None,
        "registers": (answer.get("compiled") or {}).get("registers_per_thread", {}).get("value"),
        "basis": answer["basis"]["runtime"],
    }


add_field_options(compare, _FIELDS, _REPEATABLE)
