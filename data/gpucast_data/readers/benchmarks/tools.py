"""What each benchmark's result says, in one form. A reader follows the source of the releases it names."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gpucast_data.io.documents import read_document
from gpucast_data.schema.errors import InputError, shown

Record = Mapping[str, Any]

_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "sec": 1e3, "s": 1e3}
# Tokenising a random prompt again changes its length a little.
_EQUAL_WITHIN = 0.05
_VLLM_RESULTS = re.compile(
    r"(mean|median|std|p[\d.]+|total|spec_decode|request|probe|max_output|max_concurrent)_.*|.*_throughput|date"
    r"|duration|completed|failed|label|endpoint_type|(model|tokenizer)_id|num_prompts|burstiness"
    r"|max_concurrency|rtfx|run_number|dataset_name|random_.*"
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """Lengths and times are means. None stands for what the result does not say."""

    input_tokens: float | None
    output_tokens: float | None
    equal_lengths: bool | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float | None = None
    output_tokens_per_s: float | None = None
    requests_per_s: float | None = None
    completed: float | None = None
    missing: float = 0
    """Requests that failed or were never sent."""
    clients: float | None = None
    """The most requests in flight, if there was a limit."""
    rate_rps: float | None = None
    """The rate asked for. Infinity is a closed loop."""
    steady: bool = True
    """False for arrivals in bursts, or as in a trace."""
    tokens_per_step: float | None = None
    """With speculative decoding."""
    model: object = None
    settings: Record = field(default_factory=dict)
    """Of the server, under whatever names the user or the engine gave them."""


def results_in(record: Record, path: Path) -> list[Callable[[], Result]]:
    """A reader for each run in ``record``, or none if no benchmark wrote it."""
    if "op" in record:
        return []
    if isinstance(record.get("benchmarks"), list):
        return [partial(_guidellm, record, one) for one in record["benchmarks"]]
    if "load_summary" in record and "successes" in record:
        return [partial(_inference_perf, record, path)]
    if isinstance(record.get("request_throughput"), Mapping) or "input_config" in record:
        return [partial(_aiperf, record)]
    if (
        sum(key in record for key in ("completed", "total_input_tokens", "request_throughput", "model_id"))
        > 1
    ):
        is_sglang = not {"mean_e2e_latency_ms", "server_info", "input_throughput"}.isdisjoint(record)
        return [partial(_sglang, record, path) if is_sglang else partial(_vllm, record)]
    return []


def _vllm(record: Record) -> Result:
    """``vllm bench serve --save-result``, 0.36.0."""
    if "ramp_up_strategy" in record:
        raise InputError("file", "Its rate was ramped up, so its means are of no one load. Use a fixed rate.")
    settings = {key: value for key, value in record.items() if not _VLLM_RESULTS.fullmatch(key)}
    tokens_per_step = _number(record, "spec_decode_acceptance_length")
    if tokens_per_step and (percent := _number(record, "spec_decode_acceptance_rate")):
        settings["speculative_tokens"] = round((tokens_per_step - 1) / percent * 100)
    is_random = "random" in str(record.get("dataset_name", "random"))
    equal = None if is_random and record.get("random_range_ratio", 0) in (0, "0", "0.0") else False
    return replace(
        _shared_figures(record, _number(record, "num_prompts"), equal),
        latency_ms=_number(record, "mean_e2el_ms"),
        steady=record.get("burstiness") == math.inf or (_number(record, "burstiness") or 1) >= 1,
        tokens_per_step=tokens_per_step,
        model=record.get("model_id"),
        settings=settings,
    )


def _sglang(record: Record, path: Path) -> Result:
    """``sglang.bench_serving``, 1.0.1."""
    server = _at(record, "server_info") or {}
    # A router of split pools lists its servers.
    decode, prefill = _at(server, "decode"), _at(server, "prefill")
    if not decode:
        settings = _sglang_layout([server])
    elif isinstance(decode, list) and isinstance(prefill, list) and prefill:
        server, settings = decode[0], _sglang_layout(decode) | {"prefill": _sglang_layout(prefill)}
    else:
        raise InputError("file", "Prefill and decode ran on separate servers, but it does not list them.")
    # Its dtype is that of the activations.
    names = ("quantization", "kv_cache_dtype", "cpu_offload_gb", "chunked_prefill_size", "enable_eplb")
    settings |= {name: _at(server, name) for name in names} | {"backend": record.get("backend")}
    if requests := _number(server, "max_running_requests"):
        settings["max_batch"] = math.ceil(requests / settings.get("dp", 1))
    if tokens_per_step := _number(record, "accept_length"):
        settings["speculative_tokens"] = _at(server, "speculative_num_steps")
    if percent := _number(record, "cache_report.cache_hit_rate_pct"):
        settings["prefix_cache_hit_rate"] = percent / 100
    # Only the file's default name says how many requests were sent.
    named = re.match(rf"{re.escape(str(record.get('backend')))}_\d{{4}}_(\d+)_", path.name)
    ratio = _number(record, "random_range_ratio")
    equal = None if ratio is None else ratio >= 1 - _EQUAL_WITHIN
    equal = equal if "random" in str(record.get("dataset_name", "random")) else False
    return replace(
        _shared_figures(record, named and int(named[1]), equal),
        latency_ms=_number(record, "mean_e2e_latency_ms"),
        steady=record.get("request_rate") != "trace",
        tokens_per_step=tokens_per_step,
        model=_at(server, "model_path") or record.get("model_id"),
        settings=settings,
    )


def _sglang_layout(servers: list[Any]) -> dict[str, Any]:
    """Its tp counts all the GPUs of a stage, and its dp means replicas unless attention is data-parallel."""
    names = ("tp_size", "pp_size", "ep_size", "dp_size", "attn_dp_size", "enable_dp_attention")
    server = servers[0]
    if any(_at(other, name) != _at(server, name) for other in servers[1:] for name in names):
        raise InputError("file", "The servers of one pool were split differently, which no run describes.")
    tp, pp, ep, copies, ranks = (_number(server, name) for name in names[:-1])
    if _at(server, "enable_dp_attention"):
        ranks, copies = max(ranks or 1, copies or 1), 1
    layout = {"tp": tp and tp / (ranks or 1), "pp": pp, "ep": ep}
    counts = {"dp": ranks or 1, "replicas": len(servers) * (copies or 1)}
    return {name: ways for name, ways in layout.items() if ways} | {
        name: count for name, count in counts.items() if count > 1
    }


def _shared_figures(record: Record, sent: float | None, equal: bool | None) -> Result:
    """What vLLM's and SGLang's benchmarks write under the same keys."""
    if not (completed := _number(record, "completed")):
        raise InputError("completed", "No request completed. Run it again.")
    lengths = [_at(record, f"{side}_lens") for side in ("input", "output")]
    with suppress(TypeError, ValueError):
        sent = len(lengths[1])
        equal = all(_are_equal(min(filter(None, each)), max(each)) for each in lengths)
    totals = [_number(record, f"total_{side}_tokens") for side in ("input", "output")]
    requests_per_s = _number(record, "request_throughput") or completed / (
        _number(record, "duration") or math.inf
    )
    rate = record.get("request_rate", "inf")
    rate_rps = (
        math.inf
        if rate in ("inf", math.inf)
        else requests_per_s
        if rate == "trace"
        else _number(record, "request_rate")
    )
    return Result(
        input_tokens=totals[0] and totals[0] / completed,
        output_tokens=totals[1] and totals[1] / completed,
        equal_lengths=equal,
        ttft_ms=_number(record, "mean_ttft_ms"),
        tpot_ms=_number(record, "mean_tpot_ms"),
        output_tokens_per_s=_number(record, "output_throughput"),
        requests_per_s=requests_per_s,
        completed=completed,
        missing=max(_number(record, "failed") or 0, (sent or 0) - completed),
        clients=_number(record, "max_concurrency"),
        rate_rps=rate_rps,
    )


def _aiperf(record: Record) -> Result:
    """AIPerf 0.3 and 0.13, and its forerunner genai-perf 0.0.10 and 0.0.16. Their ITL is our TPOT."""
    if record.get("was_cancelled") or record.get("is_complete") is False:
        raise InputError("completed", "The run was stopped before its end. Run it again.")
    config = _at(record, "input_config")
    phases = listed if isinstance(listed := _at(config, "phases"), list) else []
    phases = [one for one in phases if "warmup" not in (_at(one, "kind"), _at(one, "name"))]
    if len(phases) > 1:
        raise InputError("file", "It has several phases, so its means are of no one load. Run one at a time.")
    load = phases[0] if phases else _at(config, "loadgen", "perf_analyzer.stimulus") or config
    clients, rate_rps = _number(load, "concurrency"), _number(load, "rate", "request_rate")

    def time_ms(name: str) -> float | None:
        mean, unit = _number(record, f"{name}.avg"), str(_at(record, f"{name}.unit") or "ms")
        if unit not in _MS_PER_UNIT:
            raise InputError(name, f"The unit of {name} must be one of time, got {shown(unit)}.")
        return mean and mean * _MS_PER_UNIT[unit]

    return replace(
        _lengths(_at(record, "input_sequence_length"), _at(record, "output_sequence_length")),
        ttft_ms=time_ms("time_to_first_token"),
        tpot_ms=time_ms("inter_token_latency"),
        latency_ms=time_ms("request_latency"),
        output_tokens_per_s=_number(record, "output_token_throughput.avg"),
        requests_per_s=_number(record, "request_throughput.avg"),
        completed=_number(record, "request_count.avg"),
        missing=_number(record, "error_request_count.avg") or 0,
        clients=clients,
        rate_rps=rate_rps or (clients and math.inf),
        model=_at(config, "models.items.0.name", "endpoint.model_names.0", "model_names.0", "model.0"),
    )


def _guidellm(report: Record, one: object) -> Result:
    """GuideLLM 0.3 and 0.8. Its time_per_output_token counts the first token, so its ITL is our TPOT."""

    def mean(name: str) -> float | None:
        return _number(one, f"metrics.{name}.successful.mean")

    totals, strategy = (
        _at(one, "metrics.request_totals", "request_totals"),
        _at(one, "config.strategy", "args.strategy"),
    )
    completed, cut_off = (_number(totals, name) or 0 for name in ("successful", "incomplete"))
    clients = (
        1 if _at(strategy, "type_") == "synchronous" else _number(strategy, "streams", "max_concurrency")
    )
    return replace(
        _lengths(*(_at(one, f"metrics.{side}_token_count.successful") for side in ("prompt", "output"))),
        ttft_ms=mean("time_to_first_token_ms"),
        tpot_ms=mean("inter_token_latency_ms"),
        latency_ms=1000 * (mean("request_latency") or 0),
        output_tokens_per_s=None if cut_off else mean("output_tokens_per_second"),
        requests_per_s=mean("requests_per_second"),
        completed=completed,
        # A time limit cuts off the requests in flight. If those are the most, only the quickest were timed.
        missing=(_number(totals, "errored") or 0) + cut_off * (cut_off > completed),
        clients=clients,
        rate_rps=_number(strategy, "rate") or (clients and math.inf),
        model=_at(one, "config.backend.model", "worker.backend_model"),
        settings=_mapping(_at(report, "config.metadata.labels") or _at(one, "extras")),
    )


def _inference_perf(record: Record, path: Path) -> Result:
    """inference-perf 0.2 and 0.7. Its times are in seconds, and it names the model in a file beside."""
    if path.name.startswith("summary_") and path.with_name("stage_1_lifecycle_metrics.json").exists():
        message = "It sums up several stages. Give each stage_N_lifecycle_metrics.json with its own --from."
        raise InputError("file", message)
    config = path.with_name("config.yaml")
    server = _at(read_document(config, "file"), "server") if config.is_file() else None
    done, clients = record["successes"], _number(record, "load_summary.concurrency")
    settings = {"backend": _at(server, "type")}
    if cached := _number(done, "prompt_tokens.cached"):
        settings["prefix_cache_hit_rate"] = cached / (_number(done, "prompt_tokens.total") or cached)
    times = ("time_to_first_token", "time_per_output_token", "request_latency")
    ttft_ms, tpot_ms, latency_ms = (1000 * (_number(done, f"latency.{name}.mean") or 0) for name in times)
    return replace(
        _lengths(_at(done, "prompt_len", "prompt_tokens"), _at(done, "output_len", "output_tokens")),
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        latency_ms=latency_ms,
        output_tokens_per_s=_number(done, "throughput.output_tokens_per_sec"),
        requests_per_s=_number(done, "throughput.requests_per_sec"),
        completed=_number(done, "count"),
        missing=_number(record, "failures.count") or 0,
        clients=clients,
        # A closed loop's requested_rate is its number of requests.
        rate_rps=math.inf if clients else _number(record, "load_summary.requested_rate"),
        model=_at(server, "model_name"),
        settings=settings,
    )


def _lengths(*sides: object) -> Result:
    """A result with only its lengths, from the statistics of the prompts and of the outputs."""
    means = [_number(side, "avg", "mean") for side in sides]
    ends = [(_number(side, "min") or 0, _number(side, "max") or 0) for side in sides]
    equal = all(_are_equal(*pair) for pair in ends) if all(most for _, most in ends) else None
    return Result(input_tokens=means[0], output_tokens=means[1], equal_lengths=equal)


def _are_equal(least: float, most: float) -> bool:
    return most - least <= _EQUAL_WITHIN * most


def _mapping(value: object) -> Record:
    return value if isinstance(value, Mapping) else {}


def _at(record: object, *paths: str) -> Any:
    """The value at the first of these dotted paths that has one."""
    for path in paths:
        value: Any = record
        for key in path.split("."):
            value = dict(zip("0", value, strict=False)) if isinstance(value, list) else value
            value = _mapping(value).get(key)
        if value not in (None, ""):
            return value
    return None


def _number(record: object, *paths: str) -> float | None:
    value = _at(record, *paths)
    with suppress(ValueError):  # vLLM's --metadata writes text, even over a figure of its own.
        value = float(value) if isinstance(value, str) else value
    if value is not None and (type(value) not in (int, float) or not 0 <= value < 1e15):
        raise InputError(paths[0], f"{paths[0]} must be a number of 0 or more, got {shown(value)}.")
    return value and float(value)
