"""A training query with its model read and its defaults settled, and what each GPU holds under it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.llm import Architecture, resolve_model
from gpucast_data.llm.architecture import PLAIN_DTYPES, Layer, Stage
from gpucast_data.llm.footprint import expert_bytes, layer_weight_bytes, outer_parameters
from gpucast_data.llm.parallelism import Flaws, Parallelism
from gpucast_data.llm.parts import share
from gpucast_data.schema.answers import Change
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import check_joinable, linked_gpus
from gpucast_data.workloads.llm_training import TRAINED_DTYPES, TRANSFORMERS, LlmTraining
from gpucast_data.workloads.lora_targets import ALL_LINEAR
from gpucast_models.workloads.llm.precision import as_loaded
from gpucast_models.workloads.llm_training.adapters import Linear, linears

FP32_BYTES = 4


class Held(NamedTuple):
    """A layer's part on one GPU, before ZeRO. Experts are apart, since fewer replicas hold each."""

    dense_bytes: float
    expert_bytes: float
    dense_trained: int
    expert_trained: int


@dataclass(frozen=True)
class TrainingPlan:
    job: LlmTraining
    model: Architecture
    gpu: Gpu
    dtype: str

    def __post_init__(self) -> None:
        job, layers = self.job, self.model.layers
        check_joinable(self.gpu, job.gpus)
        job.split.check(self._flaws, self.framework)
        if job.virtual_stages > (most := share(layers + 2, job.pp)):
            message = f"virtual_stages must be at most a stage's layers ({most}), got {job.virtual_stages}."
            raise InputError("virtual_stages", message)
        if job.lora_targets and not self.trained_parameters:
            message = f"The model has none of the modules in lora_targets. Give {ALL_LINEAR}, or others."
            raise InputError("lora_targets", message)

    def _flaws(self, split: Parallelism) -> Flaws:
        yield from split.flaws(self.model)
        if self.model.experts % split.ep:
            yield InputError(
                "ep", f"ep must divide the model's experts ({self.model.experts}), got {split.ep}."
            )
        length = self.job.seq_len
        is_split = self.job.sequence_parallel and not self.is_eager
        if length % (multiple := split.sequence_multiple(sequence_parallel=is_split)):
            yield InputError(
                "seq_len",
                f"seq_len must be a multiple of {multiple} to be split with tp {split.tp} and cp {split.cp}, "
                f"got {length}. Give {max(round(length / multiple), 1) * multiple}"
                + (", or set sequence_parallel to false." if split.cp == 1 else "."),
            )
        if split != self.split:
            try:
                change: Change = self.split.changes_to(split)
                replace(self.job, **change)
            except InputError as error:
                yield error

    @property
    def framework(self) -> str:
        return self.job.trainer

    @property
    def is_eager(self) -> bool:
        """Whether the model is transformers' own code, whose kernels and tensors are counted one by one."""
        return self.framework == TRANSFORMERS

    @property
    def uses_deepspeed(self) -> bool:
        """Hugging Face's trainer shares out or offloads the optimizer's state alone only through that."""
        return self.is_eager and (self.job.zero in (1, 2) or self.job.offload_optimizer)

    @property
    def keeps_layers_whole(self) -> bool:
        """In a pipeline, FSDP gathers weights and scatters gradients once in a step, as torchtitan does."""
        return self.job.zero == 3 and self.job.pp > 1 and self.split.replicas > 1

    @property
    def stored_dtype(self) -> str:
        """Of the large matrices. With its scales quantised too, NF4 takes the room of int4."""
        if not self.job.lora_rank:
            # Weights that are trained have a copy in 16 bits, whatever format the products are in.
            return self.activation_dtype
        return "int4" if self.dtype == "nf4" else self.dtype

    @property
    def unpacks(self) -> bool:
        """Whether frozen matrices are unpacked to 16 bits by a kernel of their own, before each product."""
        return self.is_eager and self.stored_dtype not in PLAIN_DTYPES

    @property
    def loops_over_experts(self) -> bool:
        """No grouped product takes packed weights."""
        return self.job.expert_loop or self.unpacks

    @property
    def product_dtype(self) -> str:
        return self.activation_dtype if self.unpacks else self.dtype

    @cached_property
    def plain_bytes(self) -> int:
        """Of a weight that is not quantised. AdamW's small numbers vanish in fp16, so that is never pure."""
        job, is_mixed = self.job, self.job.mixed_precision
        if is_mixed is None:
            is_mixed = self.activation_dtype == "fp16" and not job.lora_rank
        return FP32_BYTES if is_mixed and self.is_eager and not self.uses_deepspeed else self.element_bytes

    @property
    def trained_bytes(self) -> int:
        """Of a weight that is updated, and of its gradient. PEFT keeps adapters in 32 bits."""
        return FP32_BYTES if self.is_eager and self.job.lora_rank else self.plain_bytes

    @property
    def casts_weights(self) -> bool:
        """Under autocast the stream between blocks stays in 32 bits. FSDP casts whole layers instead."""
        is_sharded = self.job.zero == 3 and self.split.replicas > 1
        return self.plain_bytes > self.element_bytes and not is_sharded

    @property
    def gpus_per_node(self) -> int:
        return linked_gpus(self.gpu, self.job.gpus_per_node)

    @cached_property
    def activation_dtype(self) -> str:
        return self.model.activation_dtype(self.dtype)

    @cached_property
    def element_bytes(self) -> int:
        return int(DTYPES[self.activation_dtype].output_bytes)

    @cached_property
    def tokens(self) -> int:
        """A micro batch's tokens on one GPU of a context-parallel group."""
        return self.job.micro_batch * share(self.job.seq_len, self.job.cp)

    @property
    def split(self) -> Parallelism:
        return self.job.split

    @property
    def stages(self) -> tuple[tuple[int, Stage], ...]:
        """Each different stage, with the first position that it has in the pipeline."""
        return _distinct_stages(self.model, self.job.pp)

    def linears(self, layer: Layer) -> tuple[Linear, ...]:
        return linears(layer, self.job.tp, self.model.model_type)

    def adapted(self, layer: Layer, tp: int | None = None) -> list[Linear]:
        """The modules that have LoRA adapters."""
        if not self.job.lora_rank:
            return []
        modules = linears(layer, tp or self.job.tp, self.model.model_type)
        return [module for module in modules if module.is_among(self.job.lora_targets or (ALL_LINEAR,))]

    def _adapter_parameters(self, layer: Layer, tp: int) -> int:
        return (self.job.lora_rank or 0) * sum(module.k + module.n for module in self.adapted(layer, tp))

    def held(self, layer: Layer) -> Held:
        stored = self.stored_dtype
        if self.plain_bytes == FP32_BYTES and stored in PLAIN_DTYPES:
            stored = "fp32"
        whole = _held(self.model, layer, stored, self.split.in_a_layer)
        if not self.job.lora_rank:
            return whole
        adapters = self._adapter_parameters(layer, self.job.tp)
        return Held(whole.dense_bytes + adapters * self.trained_bytes, whole.expert_bytes, adapters, 0)

    def held_outside(self, stage: Stage) -> Held:
        """The embeddings and the head. Vision towers are frozen."""
        parameters = outer_parameters(self.model, stage, self.job.tp)
        towers = stage.first * self.model.tower_parameters // self.job.tp
        return Held(parameters * self.plain_bytes, 0, 0 if self.job.lora_rank else parameters - towers, 0)

    def holdings(self, stage: Stage) -> list[tuple[Held, int]]:
        """Each kind of layer with its count, and last what lies outside them."""
        layers = [(self.held(group.layer), group.count) for group in stage.groups]
        return [*layers, (self.held_outside(stage), 1)]

    def weights_bytes(self, stage: Stage) -> float:
        """What one GPU of the stage keeps between passes."""
        ways = (self.split.replicas, self.split.expert_replicas) if self.job.zero == 3 else (1, 1)
        return sum(n * (h.dense_bytes / ways[0] + h.expert_bytes / ways[1]) for h, n in self.holdings(stage))

    def trained_in(self, stage: Stage) -> int:
        """The parameters that one GPU of the stage computes gradients for."""
        return sum(n * (held.dense_trained + held.expert_trained) for held, n in self.holdings(stage))

    def updated_parameters(self, stage: Stage) -> float:
        """The parameters whose optimizer state one GPU of the stage keeps."""
        ways = (self.split.replicas, self.split.expert_replicas) if self.job.zero else (1, 1)
        return sum(
            n * (h.dense_trained / ways[0] + h.expert_trained / ways[1]) for h, n in self.holdings(stage)
        )

    @property
    def trained_parameters(self) -> int:
        """The whole model's parameters that are updated."""
        if self.job.lora_rank:
            return sum(group.count * self._adapter_parameters(group.layer, 1) for group in self.model.groups)
        return self.model.parameters - self.model.tower_parameters


def plan_for(job: LlmTraining, gpu: Gpu, *, local: bool) -> TrainingPlan:
    model = as_loaded(resolve_model(job.model, local=local), gpu)
    return TrainingPlan(job, model, gpu, job.dtype or _usual_dtype(job, model, gpu))


def _usual_dtype(job: LlmTraining, model: Architecture, gpu: Gpu) -> str:
    """The checkpoint's, where it can be trained in."""
    plain = model.activation_dtype(model.dtype)
    if job.trainer == TRANSFORMERS:
        # It trains adapters on any quantised checkpoint but one in mxfp4, and the weights of none.
        if job.lora_rank and model.dtype not in (*PLAIN_DTYPES, "mxfp4"):
            return model.dtype
        return "bf16" if plain == "fp16" and "bf16" in gpu.peak_tflops else plain
    runs_here = any(unit in gpu.peak_tflops for unit in DTYPES[model.dtype].compute)
    return model.dtype if runs_here and (job.lora_rank or model.dtype in TRAINED_DTYPES) else plain


@lru_cache(maxsize=4096)
def _held(model: Architecture, layer: Layer, stored: str, split: Parallelism) -> Held:
    """With every weight trained."""
    tp, ep, ways = split.tp, split.ep, split.expert_tp
    total_bytes = layer_weight_bytes(model, layer, stored, split)
    count = share(layer.moe.experts, ep) if layer.moe else 0
    routed_bytes = count * expert_bytes(model, layer, stored, ways)
    routed = count * layer.expert_parameters(ways)
    return Held(total_bytes - routed_bytes, routed_bytes, layer.dense_parameters(tp), routed)


def _stage_sizes(model: Architecture, pp: int) -> list[int]:
    """Trainers balance the stages' work, so the head takes the place of some of the last stage's layers."""
    if pp == 1:
        return [model.layers]
    layer = sum(group.count * group.layer.weights_used for group in model.groups) / model.layers
    head = model.head().parameters / layer
    fair = max(0, (model.layers + head) / pp - head)
    last = min(math.ceil(fair), int(fair), key=lambda n: max(n + head, share(model.layers - n, pp - 1)))
    even, spare = divmod(model.layers - last, pp - 1)
    return [even + (index < spare) for index in range(pp - 1)] + [last]


@lru_cache(maxsize=1024)
def _distinct_stages(model: Architecture, pp: int) -> tuple[tuple[int, Stage], ...]:
    first_at: dict[Stage, int] = {}
    for index, stage in enumerate(model.split(_stage_sizes(model, pp))):
        first_at.setdefault(stage, index)
    return tuple((index, stage) for stage, index in first_at.items())
