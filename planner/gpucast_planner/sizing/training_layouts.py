"""The parallel plans with which a training job fits on its GPUs."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from gpucast_data.gpus import Gpu
from gpucast_data.io.formatting import gib
from gpucast_data.llm import resolve_model
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.llm_training import TRANSFORMERS, LlmTraining
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_training.learned import LearnedTraining
from gpucast_models.workloads.llm_training.plan import plan_for
from gpucast_models.workloads.llm_training.step import memory_of

TRAINING_LAYOUT = ("tp", "pp", "cp", "ep", "zero", "recompute", "micro_batch")
# Sequences are split only into parts at least this long.
_LEAST_CONTEXT_PART = 4096
_ROOMY_SHARE = 0.75
# A quick search tries micro batches of one sequence and of about so many tokens.
_FULL_TOKENS = 8192
# For each stage of ZeRO, it stops after so many plans with room to spare.
_QUICK_PLANS = 4


def fitting_layouts(
    predictor: Predictor,
    gpu: Gpu,
    given: Mapping[str, Any],
    refusals: list[InputError],
    *,
    quick: bool = False,
) -> Iterator[dict[str, Any]]:
    """The fields of each plan that fits. More recomputation is tried only where less leaves little room."""
    learned, least_bytes, roomy = LearnedTraining(predictor), math.inf, Counter[int]()
    for fields in _layouts(predictor, given, quick=quick):
        if quick and roomy[fields["zero"]] == _QUICK_PLANS:
            continue
        for recompute in [given["recompute"]] if "recompute" in given else ("none", "selective", "full"):
            fields["recompute"] = recompute
            try:
                job = plan_for(LlmTraining(**fields), gpu, local=predictor.local)
            except InputError as error:
                refusals.append(error)
                break
            needed_bytes = sum(memory_of(job, learned).values())
            least_bytes = min(least_bytes, needed_bytes)
            if needed_bytes <= gpu.memory_bytes:
                yield fields.copy()
            if needed_bytes <= _ROOMY_SHARE * gpu.memory_bytes:
                roomy[fields["zero"]] += 1
                break
    if gpu.memory_bytes < least_bytes < math.inf:
        text = f"The most frugal needs {gib(least_bytes)} on each of {given['gpus']:,} {gpu.name}."
        refusals.append(InputError("training", text, "does_not_fit"))


def _layouts(predictor: Predictor, given: Mapping[str, Any], *, quick: bool) -> list[dict[str, Any]]:
    """Those that split the model least come first."""
    experts, seq_len = resolve_model(given["model"], local=predictor.local).experts, given["seq_len"]
    batches = [size for size in (1, 2, 4, 8) if not quick or size == 1 or size * seq_len <= _FULL_TOKENS]
    ways = {
        "tp": (1, 2, 4, 8),
        "pp": (1, 2, 4, 8, 16),
        "cp": [ways for ways in (1, 2, 4, 8, 16) if ways == 1 or seq_len // ways >= _LEAST_CONTEXT_PART],
        "ep": [ways for ways in (1, 4, 8, 16, 32, 64) if ways <= max(experts, 1)],
        "zero": (1, 3),
        "micro_batch": sorted({1, batches[-1]}) if quick else batches,
    }
    is_fine_tuning = (given.get("lora_rank") or given["gpus"] == 1) and given.get("pp", 1) == 1
    if given.get("framework") == TRANSFORMERS or (is_fine_tuning and not given.get("framework")):
        # Hugging Face's trainer is run with DDP or FSDP.
        ways |= dict.fromkeys(("tp", "pp", "cp", "ep"), (1,))
        ways["zero"] = (0, 3) if given["gpus"] > 1 else (0,)
    ways = {key: [given[key]] if key in given else values for key, values in ways.items()}
    layouts = [{**given, **dict(zip(ways, values, strict=True))} for values in product(*ways.values())]
    # Gathering every layer's weights for each micro batch of a pipeline is never worth it.
    layouts = [it for it in layouts if it["zero"] < 3 or it["pp"] == 1 or {"zero", "pp"} <= given.keys()]
    return sorted(layouts, key=lambda it: it["tp"] * it["pp"] * it["cp"])
