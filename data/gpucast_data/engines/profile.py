"""What describes an engine, and the start-up rules that all engines share."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import ClassVar, NamedTuple

from gpucast_data.gpus import Gpu
from gpucast_data.gpus.occupancy import SM_LIMITS, sm_limits
from gpucast_data.kernels.sequences import KV_BYTES
from gpucast_data.llm.architecture import PLAIN_DTYPES, Architecture
from gpucast_data.llm.mixers import CompressedAttention, LatentAttention, SelfAttention
from gpucast_data.llm.parallelism import Flaws, Parallelism
from gpucast_data.llm.parts import share
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import check_joinable, host_gpus, linked_gpus
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_data.workloads.prefill_pool import Phase

TORCH_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "tf32": "float32"}
Flags = dict[str, object]
"""True is a switch, a list repeats its flag, and what is false is left out."""

DEEPEP_CAPABILITY = 90
_VENDORS = ("nvidia", "amd", "intel")
_SPARSE_ATTENTION_CAPABILITY = 90
# AWQ's and GPTQ's experts have their groups halved, down to this, until they fit a GPU's part.
_LEAST_EXPERT_GROUP = 32


class Setup(NamedTuple):
    """A server with its models read and its formats settled."""

    server: LlmServer
    gpu: Gpu
    model: Architecture
    draft: Architecture | None
    dtype: str
    cache_dtype: str

    @property
    def split(self) -> Parallelism:
        return self.server.split

    @property
    def is_latent(self) -> bool:
        return any(isinstance(group.layer.mixer, LatentAttention) for group in self.model.groups)

    @property
    def overrides_cache(self) -> bool:
        """Whether an engine must be told the cache's format."""
        own = self.model.kv_dtype or self.model.activation_dtype(self.dtype)
        return self.cache_dtype == "fp8" or KV_BYTES[self.cache_dtype] != KV_BYTES.get(own, 4)

    @property
    def nodes(self) -> int:
        """Engines put as many GPUs on each, and a dp group lies within one node or fills several."""
        gpus, group = self.server.gpus, self.server.tp * self.server.pp
        most = min(host_gpus(self.gpu, self.server.gpus_per_node), gpus)
        return gpus // next(n for n in range(most, 0, -1) if gpus % n == 0 and not (n % group and group % n))

    @property
    def drafter(self) -> str | None:
        """What an engine is told to draft with. None for the model's own layers of multi-token prediction."""
        if self.draft is None and self.model.drafts_itself:
            return None
        return (self.draft and self.draft.served_as) or "DRAFT_MODEL"

    @property
    def balances_experts(self) -> bool:
        return self.server.balanced_experts and self.server.ep > 1

    @property
    def spare_experts(self) -> int:
        """The copies that give every GPU as many experts."""
        return -self.model.experts % self.server.ep

    @property
    def dispatches_over_network(self) -> bool:
        """Whether tokens go to their experts in other nodes, by a library that needs even shares of them."""
        server = self.server
        is_wide = server.dp > 1 and server.ep == self.split.expert_hosts
        is_even = self.balances_experts or not self.spare_experts
        return is_wide and is_even and server.ep > linked_gpus(self.gpu, server.gpus_per_node)


class Limits(NamedTuple):
    """The most tokens in a step, and the most requests that run at once."""

    tokens: int
    requests: int


class Room(NamedTuple):
    """One GPU's memory, in bytes."""

    total: float
    """As CUDA reports it."""
    free: float
    """What CUDA's context and graphs leave."""
    weights: int
    activations: int
    runtime: int

    @property
    def fixed(self) -> int:
        return self.weights + self.activations + self.runtime


class StateBlocks(NamedTuple):
    """Blocks for recurrent states. To start, an engine needs one for each request of ``max_batch``."""

    in_cache: int
    per_request: int


class LaunchSettings(NamedTuple):
    """What a plan settles, beside the server's own fields."""

    limits: Limits
    longest_tokens: int
    room: Room
    cache_bytes: int
    phase: Phase = "both"


class EngineProfile(ABC):
    name: ClassVar[str]
    release: ClassVar[str]
    """The release whose source the whole profile was read from."""
    vendors: ClassVar[tuple[str, ...]] = _VENDORS
    least_capability: ClassVar[int]
    """The least compute capability of an NVIDIA GPU, as 75 for 7.5."""
    format_capabilities: ClassVar[Mapping[str, int]]
    """The formats that need a higher capability."""
    loads_as: ClassVar[tuple[str, ...]] = ("fp8", *PLAIN_DTYPES)
    """What it can turn an unquantised checkpoint into. Other formats need a checkpoint of their own."""
    cache_names: ClassVar[Mapping[str, str]]
    """What its flag calls each format of the cache that it can be told."""
    last_releases: ClassVar[Mapping[str, str]] = {}
    """For each model type that it no longer runs, the last release that did."""
    prefill_first: ClassVar[bool] = False
    """It stops decoding while there is a prompt to prefill."""
    states_at_prompts: ClassVar[bool] = False
    """It caches windows and recurrent states as a prompt left them, so a later turn reads the answer anew."""
    block_tokens: ClassVar[int]
    """The tokens in a page of the cache."""
    reserved_output: ClassVar[tuple[float, float]]
    """The share of the output still to come for which it keeps room as it admits a request: at first or
    after a preemption, and once settled."""
    images: ClassVar[Mapping[str, str]] = {}
    """Its makers' container of this release, by the GPU's vendor."""
    worker_flags: ClassVar[tuple[str, ...] | None] = None
    """What a replica's later nodes add to the command. None if a launcher must start them."""
    address_variables: ClassVar[tuple[str, ...]] = ()
    """Where it reads the address at which other nodes reach it."""
    metrics_flags: ClassVar[tuple[str, ...]] = ()
    metrics_path: ClassVar[str] = "/metrics"
    in_flight_metrics: ClassVar[tuple[str, str]]
    """Its gauges of running and of waiting requests."""

    @abstractmethod
    def default_limits(self, gpu: Gpu) -> Limits: ...

    @abstractmethod
    def default_usable_bytes(self, setup: Setup, room: Room) -> float:
        """What its own share of memory allows for weights, activations, runtime and cache."""

    @abstractmethod
    def words(self, setup: Setup, launch: LaunchSettings) -> tuple[Sequence[str], Flags] | None:
        """The program that the model's name follows, and its flags but the split's. None if it lacks one."""

    def loaded(self, model: Architecture, gpu: Gpu) -> Architecture:
        """The model in the format that the engine picks when it is given none."""
        return model

    def limits(self, setup: Setup) -> Limits:
        server, usual = setup.server, self.default_limits(setup.gpu)
        tokens = server.max_batched_tokens or max(usual.tokens, setup.model.whole_item_tokens)
        # Each running request takes one of a step's tokens.
        return Limits(tokens, min(server.max_batch or usual.requests, tokens))

    def usable_bytes(self, setup: Setup, room: Room) -> float:
        """For every engine, a query's share means what vLLM's does."""
        given = setup.server.gpu_memory_utilization
        wanted = self.default_usable_bytes(setup, room) if given is None else given * room.total
        return min(wanted, room.free - self.margin_bytes(setup.gpu, room))

    def margin_bytes(self, gpu: Gpu, room: Room) -> float:
        """What it leaves free, whatever its share."""
        return 0

    def state_blocks(self, setup: Setup, cache_bytes: int) -> StateBlocks | None:
        """None unless the engine holds ``max_batch`` against the room for recurrent states."""
        return None

    def unsupported(self, gpu: Gpu) -> str | None:
        """Why this release does not run on a GPU, where an earlier one may."""
        if (own := capability(gpu)) is None or own >= self.least_capability:
            return None
        return (
            f"{self.name} {self.release} does not run on {gpu.name}: it needs compute capability "
            f"{self.least_capability / 10}, and this GPU has {own / 10}."
        )

    def dropped(self, model: Architecture) -> Notice | None:
        """Why this release does not run a model that earlier ones did."""
        if (last := self.last_releases.get(model.model_type)) is None:
            return None
        text = f"{self.name} {self.release} no longer runs {model.model_type} models. Use {last} or earlier."
        return Notice("unsupported", text)

    def check(self, setup: Setup) -> None:
        """Raise an InputError for what the engine would not start with, but for want of memory."""
        check_joinable(setup.gpu, setup.server.gpus)
        for flaw in self.setting_flaws(setup):
            raise flaw
        setup.split.check(lambda split: self.split_flaws(setup, split), self.name)

    def setting_flaws(self, setup: Setup) -> Flaws:
        """What no other split would mend."""
        gpu, model, own = setup.gpu, setup.model, capability(setup.gpu)
        if gpu.vendor in _VENDORS and gpu.vendor not in self.vendors:
            yield InputError(
                "gpu", f"{self.name} does not run on {gpu.name}. Give backend vllm.", "unsupported"
            )
        if own is None or own < self.least_capability:
            return
        if own < (least := self.format_capabilities.get(setup.dtype, 0)):
            yield InputError(
                "dtype",
                f"{self.name} runs {setup.dtype} weights from compute capability {least / 10}, and "
                f"{gpu.name} has {own / 10}. Give another dtype, such as int4, or a newer GPU.",
                "unsupported",
            )
        mixers = (group.layer.mixer for group in model.groups)
        if own < _SPARSE_ATTENTION_CAPABILITY and any(
            isinstance(mixer, CompressedAttention) or (isinstance(mixer, LatentAttention) and mixer.indexer)
            for mixer in mixers
        ):
            message = (
                f"{self.name} has no kernel for sparse attention on {gpu.name}. It needs Hopper or later."
            )
            yield InputError("gpu", message, "unsupported")

    def split_flaws(self, setup: Setup, split: Parallelism) -> Flaws:
        server, model, ep = setup.server, setup.model, split.ep
        hosts, name = (
            (server.ffn_gpus, "ffn_gpus") if server.ffn_gpus else (split.expert_hosts, hosts_name(split))
        )
        if hosts % ep:
            yield InputError(
                "ep", f"ep reuses the GPUs of {name}, so it must divide {name} ({hosts}), got {ep}."
            )
        for kind, count in (("pp", split.pp), ("dp", split.dp)):
            if server.ffn_gpus and count > 1:
                yield InputError(kind, f"{kind} must be 1 with ffn_gpus, got {count}.")
        # No engine has ffn_gpus, so none has a rule for their scales.
        for field, message in _model_flaws(
            model, model.plain_dtype if server.ffn_gpus else setup.dtype, split
        ):
            yield InputError(field, message)
        for flaw in replace(split, ep=1).flaws(setup.draft) if setup.draft else ():
            yield flaw.about("For draft_model", "draft_model")

    def command(self, setup: Setup, launch: LaunchSettings) -> str | None:
        """What starts one replica. A word in capitals stands for what only the user can name."""
        server, model = setup.server, setup.model
        if self.unsupported(setup.gpu) or self.dropped(model) or server.offload_cache or server.ffn_gpus:
            return None
        if (words := self.words(setup, launch)) is None or self.cache_name(setup) is None:
            return None
        program, own_flags = words
        flags = {**setup.split.flags(server.backend, model), **own_flags}
        pairs = ((flag, one) for flag, it in flags.items() for one in (it if isinstance(it, list) else [it]))
        given = (f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in pairs if value)
        return shlex.join([*program, self.served_name(setup), *given])

    def served_name(self, setup: Setup) -> str:
        is_own = setup.dtype == setup.model.dtype or self.converts(setup)
        name = (setup.model.served_as or "MODEL") if is_own else f"{setup.dtype.upper()}_CHECKPOINT"
        # A folder's name may start like a flag.
        return f"./{name}" if name.startswith("-") else name

    def cache_name(self, setup: Setup) -> str | None:
        """The flag's name for the cache's format: empty if none is needed, and None if there is none."""
        return self.cache_names.get(setup.cache_dtype) if setup.overrides_cache else ""

    def converts(self, setup: Setup) -> bool:
        """Whether the engine makes the weights' format as it loads them."""
        model = setup.model
        return setup.dtype != model.dtype and not model.quantisation and setup.dtype in self.loads_as


def hosts_name(split: Parallelism) -> str:
    """What a message calls the GPUs that hold a layer's experts."""
    return "tp times dp" if split.dp > 1 else "tp"


def capability(gpu: Gpu) -> int | None:
    """None for another vendor's GPU, or a spec sheet with no architecture."""
    return sm_limits(gpu).compute_capability if gpu.architecture in SM_LIMITS else None


@lru_cache(maxsize=4096)
def _model_flaws(model: Architecture, dtype: str, split: Parallelism) -> list[tuple[str, str]]:
    return [
        (flaw.field, flaw.message) for flaw in chain(split.flaws(model), _cut_scales(model, dtype, split))
    ]


def _cut_scales(model: Architecture, dtype: str, split: Parallelism) -> Flaws:
    """A split may not cut through weights that share a scale."""
    # Whoever makes an int4 checkpoint chooses its groups, and often pads it to fit.
    if (
        split.expert_hosts == 1
        or dtype in PLAIN_DTYPES
        or (dtype != model.dtype and dtype.startswith("int4"))
    ):
        return
    halves = bool(model.quantisation and model.quantisation.method in ("awq", "gptq"))
    for layer in (group.layer for group in model.groups):
        widths = [(m.role, m.k, 1) for m in layer.matrices(split.tp) if m.split == "row"]
        # Keys that are wider than the values are padded, as in MiMo.
        if isinstance(mixer := layer.mixer, SelfAttention) and mixer.value_dim == mixer.head_dim:
            widths.append(("qkv", mixer.local_kv_heads(split.tp) * mixer.head_dim, 0))
        ways = split.expert_tp
        # Engines pad MXFP4's experts.
        if layer.moe and ways > 1 and not model.matrix_dtype(layer, "expert_down", dtype).startswith("mxfp4"):
            widths.append(("expert_down", share(layer.moe.expert.intermediate, ways), 1))
        for role, width, axis in widths:
            block = model.scale_block(layer, role, dtype)[axis]
            if width % (min(block, _LEAST_EXPERT_GROUP) if halves and role == "expert_down" else block):
                is_expert = role == "expert_down"
                part = "each expert" if is_expert else "a matrix"
                among = f"{hosts_name(split)} {split.expert_hosts}" if is_expert else f"tp {split.tp}"
                yield InputError(
                    "tp",
                    f"With {among}, a GPU's part of {part} has a width of "
                    f"{width:,}, which is no multiple of the block of {block} weights that share a scale "
                    f"in {dtype}.",
                )
