"""When a plan does not fit: which part overflows, and the smallest change that would fit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from gpucast_data.llm.parts import share
from gpucast_data.schema.answers import Change
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import MAX_GPUS
from gpucast_models.workloads.llm_training.plan import TrainingPlan

# In the order in which a step allocates them.
_ALLOCATED = ("weights", "gradients", "optimizer", "buffers", "activations", "logits")
_MOST_DOUBLINGS = 12
_MOST_TP = 8
_MOST_CP = 64


def overflowing_part(parts: Mapping[str, float], capacity_bytes: int) -> str:
    """The first part that there is no room for."""
    used = 0.0
    for name in _ALLOCATED:
        used += parts[name]
        if used > capacity_bytes:
            return name
    return _ALLOCATED[-1]


def smallest_change(plan: TrainingPlan, needed_bytes: Callable[[TrainingPlan], float]) -> Change | None:
    """Fields to set so that the plan fits: one if that is enough, and more GPUs only if nothing else is."""
    job = plan.job

    def fits(change: Change) -> bool:
        try:
            changed = replace(plan, job=replace(job, **change), dtype=str(change.get("dtype", plan.dtype)))
        except InputError:
            return False
        return needed_bytes(changed) <= plan.gpu.memory_bytes

    # A plan that does not fit with everything changed is common in a search, so that is found out first.
    everything: Change = {"micro_batch": 1, "zero": 3, "recompute": "full", "fused_loss": plan.is_eager}
    everything = {name: value for name, value in everything.items() if getattr(job, name) != value}
    if fits(everything):
        single = next((change for change in _single_changes(plan) if fits(change)), None)
        return single or _without_needless(everything, fits)
    for change in _larger_changes(plan):
        if fits(everything | change):
            return _without_needless(everything | change, fits)
    return None


def _single_changes(plan: TrainingPlan) -> Iterator[Change]:
    """From the one that costs the least speed."""
    job = plan.job
    if plan.is_eager and not job.fused_loss:
        yield {"fused_loss": True}
    if not job.zero:
        yield {"zero": 1}
    micro_batch = job.micro_batch
    while micro_batch := micro_batch // 2:
        yield {"micro_batch": micro_batch}
    yield from ({"zero": zero} for zero in (2, 3) if zero > job.zero)
    if job.recompute == "none" and not plan.is_eager:
        yield {"recompute": "selective"}
    if job.recompute != "full":
        yield {"recompute": "full"}


def _larger_changes(plan: TrainingPlan) -> Iterator[Change]:
    """On the same GPUs, and then on twice as many at each turn."""
    job = plan.job
    if plan.is_eager:
        yield from _frugal_changes(plan)
    for doubling in range(_MOST_DOUBLINGS):
        gpus = job.gpus << doubling
        if gpus > MAX_GPUS:
            return
        dp = job.dp << doubling
        more: Change = {"gpus": gpus} if doubling else {}
        if doubling and plan.is_eager and not (job.framework or job.lora_rank):
            # More GPUs would change the default.
            more["framework"] = plan.framework
        if doubling and job.global_batch and job.global_batch % dp:
            more["global_batch"] = share(job.global_batch, dp) * dp
        if doubling:
            yield more
        # These split the activations of a sequence that is too long for one GPU.
        ways = 1 if plan.is_eager else dp & -dp
        if (tp_ways := min(ways, _MOST_TP // job.tp, plan.gpus_per_node // job.tp)) > 1:
            yield more | {"tp": job.tp * tp_ways}
        if (cp_ways := min(ways, _MOST_CP // job.cp)) > 1:
            yield more | {"cp": job.cp * cp_ways}
        if not doubling and not job.offload_optimizer:
            yield {"offload_optimizer": True}


def _frugal_changes(plan: TrainingPlan) -> Iterator[Change]:
    """What people who fine-tune try before they rent more GPUs."""
    if plan.job.lora_rank:
        yield {"dtype": "nf4"}
    else:
        yield from ({"optimizer": name} for name in ("adamw_fused", "adamw_8bit"))


def _without_needless(change: Change, fits: Callable[[Change], bool]) -> Change:
    """Drop each field that the rest fit without, and halve each split while it fits."""
    for name in ("recompute", "zero", "micro_batch", "fused_loss"):
        if name in change and fits(fewer := {key: value for key, value in change.items() if key != name}):
            change = fewer
    for name in change.keys() & {"tp", "cp"}:
        while change[name] > 2 and fits(halved := change | {name: change[name] // 2}):
            change = halved
    return change
