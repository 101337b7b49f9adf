"""The fields of an LLM training query."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpucast_data.fields import declare, fields_of, size
from gpucast_data.kernels.options import option
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.cluster import MAX_GPUS, MAX_WAYS, LlmOnCluster, ways
from gpucast_data.workloads.lora_targets import ALL_LINEAR, lora_targets

if TYPE_CHECKING:
    from gpucast_data.llm.parallelism import Parallelism

TRANSFORMERS = "transformers"
FRAMEWORKS = ("megatron", "fsdp", "torchtitan", "nanotron", TRANSFORMERS)
TRAINED_DTYPES = ("bf16", "fp16", "fp32", "tf32", "fp8", "fp8_block", "mxfp8", "nvfp4")
FROZEN_DTYPES = ("int8", "int8_wo", "int4", "mxfp4", "nf4")
"""Formats for weights that LoRA leaves alone."""
OPTIMIZER_BYTES = {
    "adamw": 8,
    "adamw_fused": 8,
    "adamw_bf16": 4,
    "adamw_8bit": 2,
    "paged_adamw": 8,
    "paged_adamw_8bit": 2,
    "lion": 4,
    "adafactor": 0,
    "sgd": 0,
}
"""The moments of one parameter."""
_TRAINER_OPTIMIZERS = {
    "adam": "adamw",
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw_fused",
    "adamw_bnb_8bit": "adamw_8bit",
    "paged_adamw_32bit": "paged_adamw",
    "lion_32bit": "lion",
}
_TRAINER_FIELDS = ("fused_loss", "fused_kernels", "expert_loop", "lora_dropout")

MAX_MICRO_BATCH_TOKENS = 2**26


@dataclass(frozen=True, kw_only=True)
class LlmTraining(LlmOnCluster):
    """One step of training an LLM: time, MFU, memory, energy and cost."""

    gpus: int = size("GPUs in all. Those beyond tp, pp and cp are data-parallel.", maximum=MAX_GPUS)
    seq_len: int = size("Tokens in each sequence.", maximum=2**24)
    micro_batch: int = size("Sequences that a GPU takes at once.", 1, maximum=2**16)
    global_batch: int | None = size(
        "Sequences in a step. By default a micro batch for each replica and pipeline stage.", None
    )
    tp: int = ways("GPUs that split each layer.")
    pp: int = ways("Pipeline stages.")
    cp: int = ways("GPUs that split each sequence.")
    ep: int = ways("Ways that the experts are dealt out, among a stage's GPUs.")
    zero: int = size(
        "What replicas share out: 1 optimizer state, 2 gradients too, 3 weights too (FSDP).",
        0,
        minimum=0,
        maximum=3,
    )
    recompute: str = declare(
        "string",
        "Activations that the backward pass makes again: all but matrix products' results, or all.",
        "none",
        choices=("none", "selective", "full"),
    )
    dtype: str | None = option(
        "dtype",
        default=None,
        choices=(*TRAINED_DTYPES, *FROZEN_DTYPES),
        help="Format of the matrix products, and of LoRA's frozen weights. By default the config's.",
    )
    framework: str | None = declare(
        "string",
        "Whose costs apply. By default transformers for LoRA or one GPU, fsdp with zero 3, else megatron.",
        None,
        choices=FRAMEWORKS,
        aliases={
            **dict.fromkeys(("megatron_core", "megatron_bridge"), "megatron"),
            **dict.fromkeys(("huggingface", "hf", "trl", "peft"), TRANSFORMERS),
            "llm_foundry": "fsdp",
        },
    )
    sequence_parallel: bool = declare("boolean", "The tp GPUs also split the norms and residuals.", True)
    virtual_stages: int = size("Interleaved chunks of layers on each pipeline stage.", 1, maximum=MAX_WAYS)
    lora_rank: int | None = size("Train only LoRA adapters of this rank.", None, maximum=4096)
    lora_targets: tuple[str, ...] | None = declare(
        "object",
        f"The modules that get adapters, such as q_proj,v_proj. Or attention, mlp or {ALL_LINEAR} (default).",
        None,
        parse=lora_targets,
        schema={"type": ["string", "array"], "items": {"type": "string"}},
    )
    lora_dropout: float = declare("number", "Dropout on the adapters' inputs.", 0.0, minimum=0, maximum=1)
    mixed_precision: bool | None = declare(
        "boolean",
        "Weights stay in 32 bits, and products are in dtype. With transformers, by default only for fp16.",
        None,
    )
    fused_loss: bool = declare("boolean", "The loss takes the logits in chunks, as Liger's does.", False)
    fused_kernels: str = declare(
        "string",
        "One kernel for each norm and rotation, or with all for each MLP's gate too, as in Liger.",
        "none",
        choices=("none", "norms", "all"),
    )
    expert_loop: bool = declare("boolean", "Experts run one by one, as before transformers 5.", False)
    optimizer: str = declare(
        "string", "The optimizer.", "adamw", choices=tuple(OPTIMIZER_BYTES), aliases=_TRAINER_OPTIMIZERS
    )
    offload_optimizer: bool = declare("boolean", "Keep and update the optimizer state on the host.", False)
    train_tokens: float | None = declare(
        "number", "A budget of tokens, for the whole run's days, energy and cost.", None, maximum=10**16
    )
    dataset_size: int | None = size(
        "Sequences in the data set, in the place of train_tokens.", None, maximum=10**12
    )
    epochs: float | None = declare(
        "number",
        "Passes over the data set or train_tokens. By default 1.",
        None,
        minimum=0.001,
        maximum=10**4,
    )
    checkpoint_minutes: float | None = declare(
        "number",
        "Training between checkpoints. By default what loses the least time.",
        None,
        minimum=0.1,
        maximum=10**6,
    )
    checkpoint_gb_s: float | None = declare(
        "number",
        "Gigabytes a second at which the job writes a checkpoint. By default 1 for each 8 GPUs.",
        None,
        minimum=0.001,
        maximum=10**6,
    )
    gpu_mtbf_hours: float = declare(
        "number", "GPU-hours between failures that stop the job.", 50_000.0, maximum=10**12
    )
    restart_minutes: float = declare(
        "number", "From a failure until training runs again.", 10.0, minimum=0, maximum=10**4
    )

    def __post_init__(self) -> None:
        dp = self.split.dp
        if self.micro_batch * self.seq_len > MAX_MICRO_BATCH_TOKENS:
            message = f"micro_batch times seq_len must be at most {MAX_MICRO_BATCH_TOKENS:,} tokens."
            raise InputError("micro_batch", message)
        if self.sequences % dp or self.sequences < dp * self.micro_batch:
            raise InputError(
                "global_batch",
                f"global_batch must be a multiple of the {dp} data-parallel replicas, and give each at "
                f"least micro_batch ({self.micro_batch}) sequences, got {self.global_batch}.",
            )
        if self.virtual_stages > 1 and self.pp == 1:
            message = f"virtual_stages must be 1 without a pipeline, got {self.virtual_stages}."
            raise InputError("virtual_stages", message)
        if self.dtype in FROZEN_DTYPES and not self.lora_rank:
            message = f"dtype {self.dtype} is only for frozen weights. Give lora_rank, or a dtype like bf16."
            raise InputError("dtype", message)
        for name in ("lora_targets", "lora_dropout"):
            if getattr(self, name) and not self.lora_rank:
                raise InputError(name, f"{name} is for adapters. Give lora_rank too.")
        if self.dataset_size and self.train_tokens:
            raise InputError("dataset_size", "Give dataset_size or train_tokens, and not both.")
        if self.epochs and not (self.dataset_size or self.train_tokens):
            raise InputError("epochs", "epochs needs the size of one: give dataset_size or train_tokens.")
        self._check_framework()

    def _check_framework(self) -> None:
        if self.trainer != TRANSFORMERS:
            if name := self._field_for_transformers:
                message = f"This {name} is only counted for framework {TRANSFORMERS}, got {self.trainer}."
                raise InputError(name, message)
        elif self.pp > 1:
            raise InputError("pp", f"pp must be 1 with {TRANSFORMERS}, whose trainer has no pipeline.")
        elif self.dtype == "mxfp4":
            message = f"{TRANSFORMERS} cannot train on weights in mxfp4. Give the dtype bf16 or nf4."
            raise InputError("dtype", message)

    @property
    def _field_for_transformers(self) -> str | None:
        """The first field whose value no other framework takes."""
        fields = fields_of(LlmTraining)
        taken = {name: getattr(self, name) != fields[name].default for name in _TRAINER_FIELDS}
        taken["dtype"] = self.dtype == "nf4"
        taken["optimizer"] = self.optimizer.startswith("paged")
        taken["mixed_precision"] = self.mixed_precision is False
        return next((name for name, is_taken in taken.items() if is_taken), None)

    @cached_property
    def trainer(self) -> str:
        """The framework that was given, or the one that most people would run this job with."""
        if self.framework:
            return self.framework
        is_fine_tuning = (self.lora_rank or self.gpus == 1) and self.pp == 1 and self.dtype != "mxfp4"
        if is_fine_tuning or self._field_for_transformers:
            return TRANSFORMERS
        return "fsdp" if self.zero == 3 else "megatron"

    @property
    def steps(self) -> int:
        """Of the whole run, or 0 without a budget. An epoch over a data set ends with a short batch."""
        if self.dataset_size:
            return math.ceil((self.epochs or 1) * math.ceil(self.dataset_size / self.sequences))
        return math.ceil((self.epochs or 1) * (self.train_tokens or 0) / (self.sequences * self.seq_len))

    @cached_property
    def split(self) -> "Parallelism":
        return super().split.filling(self.gpus)

    @property
    def dp(self) -> int:
        """Data-parallel replicas."""
        return self.split.dp

    @property
    def sequences(self) -> int:
        """The sequences in one step."""
        return self.global_batch or self.dp * self.pp * self.micro_batch

    @property
    def micro_batches(self) -> float:
        """The micro batches that each replica accumulates in a step. The last may be short."""
        return self.sequences / (self.dp * self.micro_batch)
