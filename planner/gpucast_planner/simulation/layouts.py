"""The ways to split a model that are worth a look on a GPU."""

from collections.abc import Iterator, Mapping
from typing import cast

from gpucast_data.gpus import Gpu
from gpucast_data.llm import Architecture
from gpucast_data.llm.mixers import CompressedAttention, LatentAttention
from gpucast_data.llm.parallelism import ServedSplit
from gpucast_data.workloads.cluster import linked_gpus, spans_a_rack
from gpucast_planner.spec.serving import LAYOUT_FIELDS, Settings

TENSOR_WAYS = (1, 2, 4, 8, 16)
_STAGES = (1, 2, 4, 8)
_EXPERT_WAYS = (2, 4, 8, 16, 32, 64)
# Beside dp. A latent cache is whole on every GPU of a group, so there tp gains nothing.
_ATTENTION_WAYS = (1, 4)
# PCIe 5.0 gives 64.
_FAST_LINK_GB_S = 100


def is_clustered(gpu: Gpu) -> bool:
    """Whether its nodes come with a network that can carry experts' tokens, and caches."""
    return gpu.link_gb_s > _FAST_LINK_GB_S


def layouts_for(model: Architecture, gpu: Gpu, settings: Settings) -> Iterator[ServedSplit]:
    """Those that agree with the settings: from the fewest stages up, and then those with dp."""
    given = cast(Mapping[str, int], settings)
    node, dp = linked_gpus(gpu, given.get("gpus_per_node")), given.get("dp", 1)
    widths = [given["tp"]] if "tp" in given else [ways for ways in TENSOR_WAYS if ways <= node]
    for pp in [given["pp"]] if "pp" in given else _STAGES:
        for tp in widths:
            for ep in [given["ep"]] if "ep" in given else _expert_ways(model, tp, dp):
                yield ServedSplit(tp=tp, pp=pp, dp=dp, ep=ep)
    if not model.experts or "dp" in given or ("ep" not in given and given.keys() & LAYOUT_FIELDS):
        return
    is_latent = any(isinstance(it.layer.mixer, LatentAttention | CompressedAttention) for it in model.groups)
    for ep in [given["ep"]] if "ep" in given else _wide_ways(model, gpu, node, settings):
        for tp in [given["tp"]] if "tp" in given else _ATTENTION_WAYS[: 1 if is_latent else None]:
            if tp < ep and ep % tp == 0:
                yield ServedSplit(tp=tp, pp=given.get("pp", 1), dp=ep // tp, ep=ep)


def _expert_ways(model: Architecture, tp: int, dp: int) -> list[int]:
    return sorted({1, tp * dp if model.experts else 1}, reverse=dp > 1)


def _wide_ways(model: Architecture, gpu: Gpu, node: int, settings: Settings) -> list[int]:
    """Only spare copies of some experts fill a number of GPUs that does not divide them."""
    ways = sorted({*_EXPERT_WAYS, node if spans_a_rack(gpu) else _EXPERT_WAYS[0]})
    is_balanced = settings.get("balanced_experts")
    return [
        ep
        for ep in ways
        if (ep <= node or is_clustered(gpu))
        and ep <= model.experts
        and (is_balanced or not model.experts % ep)
    ]
