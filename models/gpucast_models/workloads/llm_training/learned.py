"""What was learned about training, and which of it applies to a plan."""

from collections.abc import Iterator, Mapping

from gpucast_data.dtypes import DTYPES
from gpucast_data.kernels.collective import DEFAULT_NETWORK_GBPS
from gpucast_data.llm.mixers import LatentAttention, Recurrent
from gpucast_models.bundle.family import gpu_key
from gpucast_models.kernels.predictor import KernelPredictor
from gpucast_models.stats.fading import Place
from gpucast_models.stats.intervals import UNSCORED, Interval
from gpucast_models.workloads.corrections import LocalCorrections, corrections_of
from gpucast_models.workloads.llm_training.memory import host_bytes
from gpucast_models.workloads.llm_training.part import PART
from gpucast_models.workloads.llm_training.plan import TrainingPlan

EVERY_RUN = "all"
_SLOWEST_MEASURED_GBPS = 200
_SMALLEST_MEASURED_NODE = 8


def scopes(plan: TrainingPlan) -> tuple[str, ...]:
    """The sets of runs whose factors multiply to this plan's, from the widest."""
    architecture = plan.gpu.architecture
    return EVERY_RUN, plan.framework, architecture, f"{plan.framework} on {architecture}"


def interval_class(plan: TrainingPlan) -> str:
    """Plans whose errors are alike."""
    if plan.model.experts and not plan.is_eager:
        return "experts"
    return "tuned" if plan.framework in ("megatron", "torchtitan") else plan.framework


def stack_of(plan: TrainingPlan) -> str:
    return f"{plan.framework} on {gpu_key(plan.gpu)}"


def unmeasured_features(plan: TrainingPlan) -> Iterator[str]:
    """What the plan does that none of the public runs did."""
    job, node = plan.job, plan.gpus_per_node
    if job.lora_rank and not plan.is_eager:
        yield f"LoRA with {plan.framework}"
    if plan.is_eager and (job.tp * job.cp > 1 or job.gpus > node):
        yield f"{plan.framework} across nodes, or with tp or cp"
    if plan.is_eager and DTYPES[plan.product_dtype].input_bytes < 2:
        yield f"{plan.framework} with products in {plan.product_dtype}"
    if host_bytes(plan):
        yield "offloading to the host"
    if job.zero == 2:
        yield "ZeRO 2"
    if plan.element_bytes == 4:
        yield f"training in {plan.dtype}"
    slow = (job.network_gbps or DEFAULT_NETWORK_GBPS) < _SLOWEST_MEASURED_GBPS
    if job.gpus > node and (slow or node < _SMALLEST_MEASURED_NODE):
        yield "so slow a fabric between GPUs"
    if job.gpus > 1 and plan.gpu.link == "pcie":
        yield "GPUs joined by PCIe"
    if job.tp > node and plan.framework != "nanotron":
        yield "tensor parallelism across nodes"
    if plan.model.experts and job.zero == 3 and not plan.is_eager:
        yield "experts under ZeRO 3"
    mixers = [group.layer.mixer for group in plan.model.groups]
    if any(isinstance(m, Recurrent) or (isinstance(m, LatentAttention) and m.indexer) for m in mixers):
        yield "training recurrent layers or sparse attention"


def place_of(plan: TrainingPlan) -> Place:
    """Where a plan lies, for a calibration."""
    job, model = plan.job, plan.model
    return Place(
        scope=stack_of(plan),
        sizes={
            **{
                name: getattr(job, name)
                for name in ("gpus", "seq_len", "micro_batch", "tp", "pp", "cp", "ep")
            },
            # Further micro batches repeat the same work, so they count for half.
            "root of micro_batches": job.micro_batches**0.5,
            "network_gbps": job.network_gbps or DEFAULT_NETWORK_GBPS,
        },
        layout={
            **{name: getattr(job, name) for name in ("zero", "recompute", "optimizer")},
            "dtype": plan.dtype,
            "across nodes": job.gpus > plan.gpus_per_node,
        },
        features={
            "model": f"{model.model_type} {model.parameters}",
            **dict.fromkeys(unmeasured_features(plan), True),
        },
    )


class LearnedTraining:
    """The trained part, and the corrections from a user's own runs."""

    def __init__(self, predictor: KernelPredictor) -> None:
        self._predictor, self.data = predictor, PART.read(predictor.bundle).data

    def time_factors(self, plan: TrainingPlan) -> dict[str, float]:
        return _product(self.data["time"], scopes(plan))

    def memory_factors(self, plan: TrainingPlan) -> dict[str, float]:
        return _product(self.data["memory"], memory_scopes(plan))

    def interval(self, reading: str, plan: TrainingPlan) -> Interval:
        intervals = self.data["intervals"].get(reading, {})
        return Interval(*intervals.get(interval_class(plan)) or intervals.get(EVERY_RUN, UNSCORED))

    def is_measured(self, reading: str, plan: TrainingPlan) -> bool:
        """Whether runs of this framework on this GPU gave that reading."""
        return stack_of(plan) in self.data["measured"].get(reading, ())

    def corrections(self, plan: TrainingPlan) -> LocalCorrections:
        # Most bundles have no correction, and a search asks this of thousands of plans.
        place = place_of(plan) if corrections_of(self._predictor, PART.name) else Place(scope="")
        return LocalCorrections(self._predictor, PART.name, place)


def _product(by_scope: Mapping[str, Mapping[str, float]], wanted: tuple[str, ...]) -> dict[str, float]:
    factors = dict(by_scope[EVERY_RUN])
    for scope in wanted[1:]:
        for name, factor in by_scope.get(scope, {}).items():
            factors[name] *= factor
    return factors


def memory_scopes(plan: TrainingPlan) -> tuple[str, ...]:
    """Few frameworks report memory, so its factors follow the plan and not the framework."""
    if plan.job.zero == 3 and plan.split.replicas > 1:
        return EVERY_RUN, "sharded weights"
    # Whatever trains experts or narrow formats at scale also fuses its loss and accumulates in place.
    is_lean = plan.model.experts or DTYPES[plan.product_dtype].input_bytes < 2
    if is_lean:
        return EVERY_RUN, "lean"
    return (
        EVERY_RUN,
        "whole weights",
        "whole weights in stages" if plan.job.pp > 1 else "whole weights at once",
    )
