"""Which model, GPU and layout a deployment has. vLLM's metrics name none for sure, and none is guessed."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.llm import Architecture, resolve_model
from gpucast_data.llm.architecture import PLAIN_DTYPES
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_planner.cluster.serving_traffic import Observed
from gpucast_planner.cluster.serving_types import ServingOptions
from gpucast_planner.simulation.layouts import TENSOR_WAYS

# Of a GPU's memory: how far a cache may be from ours, as releases and settings differ in what they keep back.
_CACHE_DOUBT = 0.05
_MOST_DRAFTED = 7
_LONG_TOKENS = 2**17
_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)")


@dataclass
class Setup:
    model: Any = None
    """As a query names it."""
    architecture: Architecture | None = None
    gpu: Gpu | None = None
    serving: dict[str, Any] = field(default_factory=dict)
    """The settings that go with the model to any GPU."""
    layout: dict[str, Any] | None = None
    """Those of today's replicas."""
    is_inferred: bool = False
    """Only the cache's size speaks for a split or a format, and it could do so by chance."""
    missing: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    def lack(self, option: str, text: str) -> None:
        self.missing.append(option)
        self.notices.append(Notice("deployment_unknown", text))


def setup_of(
    observed: Observed, options: ServingOptions, given_gpu: str | None, predictor: Predictor
) -> Setup:
    setup = Setup(serving=_serving(observed, options))
    if options.llm is not None:
        try:
            setup.architecture = resolve_model(options.llm, local=predictor.local)
        except InputError as error:
            raise InputError("llm", error.message, error.code) from error
        # The plan may be written to another folder.
        is_path = predictor.local and isinstance(options.llm, str) and _exists(options.llm)
        setup.model = str(Path(options.llm).expanduser().resolve()) if is_path else options.llm
    elif architecture := _built_in(observed.kind.served_as):
        setup.model, setup.architecture = architecture.served_as or architecture.name, architecture
    else:
        setup.lack("llm", "Its served name is not a built-in model's. Name the model in llm.")
    stated = next((it.strip() for it in (given_gpu or "").split(",") if it.strip() and "=" not in it), "")
    with suppress(InputError):
        setup.gpu, assumed = resolve_gpu(
            (observed.kind.gpus and observed.kind.gpu) or stated or observed.kind.gpu
        )
        setup.notices += assumed
    if not setup.gpu:
        setup.lack(
            "gpu", "The metrics do not say which GPU it runs on. Name it in gpu, or add DCGM's metrics."
        )
    if setup.gpu and setup.architecture:
        _find_layout(setup, setup.gpu, setup.architecture, observed, options, predictor)
    return setup


def _exists(name: str) -> bool:
    with suppress(OSError, RuntimeError, ValueError):
        return Path(name).expanduser().exists()
    return False


def _built_in(served_as: str) -> Architecture | None:
    """A served name may be a path on the server. It is never opened here, nor looked up on the Hub."""
    cached = _HUB_CACHE.search(served_as)
    for name in (
        served_as,
        f"{cached[1]}/{cached[2]}" if cached else served_as.rstrip("/").rpartition("/")[2],
    ):
        with suppress(InputError):
            return None if "{" in name else resolve_model(name, local=False)
    return None


def _serving(observed: Observed, options: ServingOptions) -> dict[str, Any]:
    totals, config = observed.totals, observed.servers[-1].cache_config
    serving: dict[str, Any] = {"dtype": options.dtype} if options.dtype else {}
    if config.get("cache_dtype", "").startswith("fp8"):
        serving["kv_dtype"] = "fp8"
    if totals["drafts"]:
        drafted = int(np.clip(round(totals["drafted_tokens"] / totals["drafts"]), 1, _MOST_DRAFTED))
        chances = np.linspace(0, 1, 101)
        kept = sum(chances**place for place in range(1, drafted + 1))
        chance = np.interp(totals["accepted_tokens"] / totals["drafts"], kept, chances)
        serving |= {"speculative_tokens": drafted, "acceptance_rate": round(float(chance), 3)}
    return serving


def _find_layout(
    setup: Setup,
    gpu: Gpu,
    model: Architecture,
    observed: Observed,
    options: ServingOptions,
    predictor: Predictor,
) -> None:
    """The cache is what the weights leave, so its size tells their split and format, and checks the rest."""
    kind, config, pp = observed.kind, observed.servers[-1].cache_config, options.pp or 1
    told_tp = options.tp or kind.gpus // (pp * kind.engines)
    common: dict[str, Any] = {
        name: it for name, it in (("pp", pp), ("dp", kind.engines), ("ep", options.ep or 1)) if it > 1
    }
    with suppress(KeyError, ValueError):
        if 0.01 <= (share := float(config["gpu_memory_utilization"])) <= 1:
            common["gpu_memory_utilization"] = share
    own = setup.serving.get("dtype")
    dtypes = [own] if own or model.dtype not in PLAIN_DTYPES else [None, "fp8", "int4"]
    tried: list[Deployment] = []
    for tp, dtype in product([told_tp] if told_tp else TENSOR_WAYS, dtypes):
        with suppress(InputError):
            server = LlmServer(model=setup.model, tp=tp, **common, **setup.serving | {"dtype": dtype})
            if (one := Deployment(predictor, gpu, server, ran=True)).memory.cache:
                tried.append(one)
    tokens = float(np.median([server.cache_tokens for server in observed.servers]))
    excess = {one: _excess(one, tokens) for one in tried}
    is_set = any(
        config.get(it, "None") != "None" for it in ("num_gpu_blocks_override", "kv_cache_memory_bytes")
    )
    matching = [one for one in tried if abs(excess[one]) <= _CACHE_DOUBT and not is_set]
    if len({one.server.tp for one in matching}) == 1:
        found = matching[0]
        setup.is_inferred = found.server.dtype != own or (found.server.tp > 1 and not told_tp)
        setup.assumptions.append(
            f"Its cache of {tokens:,.0f} tokens is that of {found.layout.dtype} weights with tp "
            f"{found.server.tp} and pp {pp} on {gpu.name}."
        )
    elif told_tp and tried and tried[0].server.dtype == dtypes[0]:
        found = tried[0]
        setup.assumptions.append(f"It has {found.layout.dtype} weights, with tp {told_tp} and pp {pp}.")
        if abs(excess[found]) > _CACHE_DOUBT and not is_set:
            ours = found.memory.cache_tokens(1)
            text = f"Its cache holds {tokens:,.0f} tokens, and as described it would hold {ours:,}."
            setup.notices.append(Notice("cache_differs", f"{text} Check llm, gpu, tp and dtype."))
    elif told_tp:
        text = f"The model does not run on {gpu.name} with tp {told_tp} and pp {pp}."
        return setup.lack("tp", f"{text} Check llm, gpu, tp, pp, ep and dtype.")
    else:
        is_odd = any(map(math.isfinite, excess.values())) and not (matching or is_set)
        why = (
            f"No layout of this model on {gpu.name} has its cache of {tokens:,.0f} tokens. Check llm and gpu."
        )
        return setup.lack("tp", f"{why if is_odd else 'The metrics do not tell its layout.'} Give tp.")
    setup.layout = {"tp": found.server.tp, **common}
    if found.server.dtype:
        setup.serving["dtype"] = found.server.dtype
    if excess[found] > 0.01:  # The servers hold no more requests than their own cache does.
        share = found.memory.usable / gpu.memory_bytes - excess[found]
        setup.layout["gpu_memory_utilization"] = math.ceil(1000 * share) / 1000
    seen = [limit for server in observed.servers if (limit := server.batch_limit())]
    if limit := options.max_batch or max(seen, default=None):
        setup.layout["max_batch"] = limit
    if not options.max_batch:
        setup.assumptions.append(
            f"Requests waited whenever {limit} ran, so that is taken as its --max-num-seqs."
            if limit
            else f"Its --max-num-seqs is the default, {found.max_batch:,}. Give max_batch if it is not."
        )
    return None


def _excess(deployment: Deployment, cache_tokens: float) -> float:
    """Our cache less theirs, over a GPU's memory. NaN with windows or states, whose blocks differ."""
    memory = deployment.memory
    if not math.isclose(memory.request_bytes(_LONG_TOKENS), _LONG_TOKENS * memory.token_bytes, rel_tol=0.01):
        return math.nan
    return (memory.cache - cache_tokens * memory.token_bytes) / deployment.gpu.memory_bytes
