"""From a benchmark's result to a run: its server, a closed loop that stands for its load, its readings.

The readings are the mean TTFT and TPOT, or else the mean latency, and a closed loop's throughput. Lengths are
equal if the result says so or, where it is silent, if the mean output is a whole number. A sweep loses only
its refused runs.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpucast_data.fields import fields_of
from gpucast_data.io.cells import AmbiguousNumberError, typed_number
from gpucast_data.io.tables import snake_case
from gpucast_data.llm.resolving import resolve_model
from gpucast_data.queries.parsing import parse_gpu
from gpucast_data.readers.benchmarks.tools import Result
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.llm_inference import LlmPools

# Clients that arrive at a rate do not start together.
_STEADY_STATE_REQUESTS = 1000
_MOST_MISSING_SHARE = 0.05
# Without streaming all tokens come at once, and TTFT is the whole request's time.
_LEAST_TPOT_MS = 0.01
# A wait this long, beside the time that requests kept coming, is a queue that was still growing.
_OVERLOADED_SHARE = 0.1
_FIELDS = fields_of(LlmPools)
# The engines' names for our fields, and those that people write in a benchmark's metadata.
_SPELLINGS = {
    "gpu": r"gpu(_?(type|name|model))?|hardware|hw|accelerator(_type)?|device(_name)?",
    "tp": r"(tp|tensor_?parallel(ism)?)(_?(size|degree))?",
    "pp": r"(pp|pipeline_?parallel(ism)?)(_?(size|degree))?",
    "ep": r"(ep|expert_?parallel(ism)?)(_?(size|degree))?|enable_expert_parallel",
    "dp": r"(dp|data_?parallel(ism)?)(_?(size|degree))?",
    "replicas": r"(num_)?(decode_)?(replicas|workers|pods)",
    # With these, an engine's tp counts all the GPUs of a stage.
    "attention_dp": r"(enable_)?(dp_attention|attention_dp)|attn_dp_size",
    "balanced_experts": r"enable_eplb",
    "dtype": r"precision|weights?_dtype",
    "quantization": r"quant(i[sz]ation)?",
    "kv_dtype": r"kv_cache(_dtype)?",
    "backend": r"engine|framework",
    "max_batch": r"max_num_seqs|max_running_requests|max_batch_size",
    "max_batched_tokens": r"max_num(_batched)?_tokens|chunked_prefill_size",
    "speculative_tokens": r"num_speculative_tokens",
    "offload_weights_gib": r"cpu_offload_gb",
}
_VALUES = {
    "backend": {r"sglang.*": "sglang", r"trt|tensorrt.?llm": "trtllm"},
    "kv_dtype": {r"fp8_.*": "fp8"},
    "quantization": {r"(awq|gptq).*|bitsandbytes": "int4", r".*_fp8": "fp8", r"modelopt_fp4": "nvfp4"},
}
_UNSAID = {
    # The protocol that the client spoke, which other engines speak too.
    "backend": r"vllm.*|openai.*",
    # To an engine this is the activations' format, whatever the weights'.
    "dtype": r"bfloat16|float16|half",
}


def benchmark_runs(
    readers: Sequence[Callable[[], Result]], given: Mapping[str, Any], place: str, warnings: list[Notice]
) -> list[Run]:
    """The runs of one record. A sweep's last runs often fail by design, so it is refused only if all do."""
    runs, errors = [], []
    for number, read in enumerate(readers, 1):
        own_place = f"{place}, run {number}" if len(readers) > 1 else place
        notes: list[Notice] = []
        try:
            result = read()
            load, readings = _measured(result, notes)
            query = {"op": "llm_inference", **load, **_server_of(result, given, notes)}
        except InputError as error:
            errors.append(error)
            notes = [Notice("rows_left_out", f"It was left out. {error}")]
        else:
            runs.append(Run(query, readings, own_place))
        warnings += [note.about(own_place) for note in notes]
    if not runs:
        raise errors[0]
    return runs


def _measured(result: Result, notes: list[Notice]) -> tuple[dict[str, float], dict[str, float]]:
    """The fields of a query that give its load, and its readings."""

    def assume(text: str) -> None:
        notes.append(Notice("run_assumed", text))

    if result.missing:
        sent = (result.completed or 0) + result.missing
        incomplete = f"Only {sent - result.missing:,.0f} of its {sent:,.0f} requests completed."
        if result.missing > _MOST_MISSING_SHARE * sent:
            raise InputError("failed", f"{incomplete} Run it again.")
        notes.append(Notice("run_incomplete", incomplete))
    if not (result.input_tokens and result.output_tokens):
        raise InputError("file", "It counts no prompt tokens or no output tokens, so it timed no generation.")
    later_tokens = max(result.output_tokens - 1, 0)
    if result.ttft_ms and (not later_tokens or (result.tpot_ms or 0) > _LEAST_TPOT_MS):
        readings = {"ttft_ms": result.ttft_ms} | ({"tpot_ms": result.tpot_ms or 0} if later_tokens else {})
        latency_ms = result.ttft_ms + later_tokens * readings.get("tpot_ms", 0)
    elif result.latency_ms:
        readings = {"runtime_ms": (latency_ms := result.latency_ms)}
        assume("It lacks a mean TTFT or TPOT, so its requests' mean latency is used. Medians are not.")
    else:
        raise InputError("file", "It has no mean TTFT and TPOT, and no mean latency. Medians cannot be used.")

    # Little's law.
    in_flight = (result.requests_per_s or 0) * latency_ms / 1000
    clients = min(result.clients or math.inf, result.completed or math.inf)
    # A rate that keeps the limit full is a closed loop all the same.
    if result.rate_rps == math.inf or (result.clients and in_flight >= 0.9 * clients):
        rounds = result.completed / clients if result.completed else _STEADY_STATE_REQUESTS
        if result.output_tokens_per_s:
            readings["output_tokens_per_s"] = result.output_tokens_per_s
    elif in_flight:
        # At a rate, a request also shares the server with itself, which a mean over time leaves out.
        clients, rounds = min(in_flight + bool(result.rate_rps), clients), _STEADY_STATE_REQUESTS
        how = f"It ran at {result.rate_rps:.3g} requests a second" if result.rate_rps else "It gives no load"
        assume(f"{how}, and is taken as the closed loop of {max(round(clients), 1)} that it reached.")
        if "tpot_ms" in readings and not _is_steady(result):
            del readings["ttft_ms"]
            assume("Its TTFT is left out, as requests came in bursts or faster than they were served.")
    else:
        raise InputError("file", "It gives neither its concurrency nor the requests that it served a second.")
    load = {
        "input_tokens": max(round(result.input_tokens), 1),
        "output_tokens": max(round(result.output_tokens), 1),
        "concurrency": max(round(clients), 1),
        "requests_per_client": rounds,
        # By default the tools send random prompts of one length. Unequal ones seldom have a whole mean.
        "equal_lengths": result.output_tokens % 1 == 0
        if result.equal_lengths is None
        else result.equal_lengths,
    }
    return load, readings


def _is_steady(result: Result) -> bool:
    sending_ms = (
        1000 * result.completed / result.rate_rps if result.completed and result.rate_rps else math.inf
    )
    return result.steady and (result.ttft_ms or 0) < _OVERLOADED_SHARE * sending_ms


def _server_of(result: Result, given: Mapping[str, Any], notes: list[Notice]) -> dict[str, Any]:
    """A query's fields. The result's own win, as a table's cells do, and ``notes`` gets what was not used."""
    settings = dict(result.settings)
    model = _model(settings.pop("model", result.model), given.get("model"), notes)
    own = _own_settings(settings, given, notes)
    server = {name: value for name, value in given.items() if name == "gpu" or name in _FIELDS}
    server["model"] = model
    if ranks := own.pop("attention_dp", None):
        stage = own.get("tp", server.get("tp", 1))
        own["dp"] = own.get("dp", stage) if ranks is True else ranks
        own["tp"] = _FIELDS["tp"].check(stage / own["dp"])
    # An engine names the method of a quantised checkpoint too, whose config says more.
    if (method := own.pop("quantization", None)) and not _is_quantised(server["model"]):
        own["dtype"] = method
    if own.get("ep") is True:
        own["ep"] = math.prod(own.get(name, server.get(name, 1)) for name in ("tp", "dp"))
    for name in own.keys() & server.keys():
        if _checked(name, server[name]) != _checked(name, own[name]):
            flag = f"--{name.replace('_', '-')}"
            notes.append(_overrides(name, shown(own[name]), flag))
    server |= own
    notes += parse_gpu(own["gpu"])[1] if "gpu" in own else ()
    if "gpu" not in server:
        raise InputError(
            "gpu", "The result names no GPU. Give --gpu, and --tp if it ran on several.", "missing_field"
        )
    if result.tokens_per_step and result.tokens_per_step > 1:
        server |= _speculation(result.tokens_per_step, server.get("speculative_tokens"), notes)
    return server


def _overrides(name: str, value: str, flag: str) -> Notice:
    return Notice("unused_option", f"The result's own {name}, {value}, is used in the place of {flag}.")


def _own_settings(
    settings: Mapping[str, Any], given: Mapping[str, Any], notes: list[Notice]
) -> dict[str, Any]:
    own: dict[str, Any] = {}
    unread = []
    for key, value in settings.items():
        spelling = snake_case(str(key))
        name = next((name for name, known in _SPELLINGS.items() if re.fullmatch(known, spelling)), spelling)
        word = str(value).strip().lower()
        if isinstance(value, list) or re.fullmatch(
            rf"auto|none|null|false|{_UNSAID.get(spelling, '')}|", word
        ):
            continue
        try:
            read = _value(name, value, word)
        except InputError:
            if spelling in ("gpu", *_FIELDS) and name not in ("backend", "model", *given):
                raise
            unread.append(f"{key}={value}")
            continue
        if _checked(name, own.setdefault(name, read)) != _checked(name, read):
            raise InputError(name, f"It gives {name} twice, as {shown(own[name])} and as {shown(read)}.")
    if unread:
        notes.append(Notice("unused_key", f"Ignored the result's {', '.join(map(shown, unread))}."))
    return own


def _value(name: str, value: Any, word: str) -> Any:
    if name in ("ep", "attention_dp") and word == "true":
        return True
    value = next((ours for known, ours in _VALUES.get(name, {}).items() if re.fullmatch(known, word)), value)
    field = _FIELDS.get({"attention_dp": "dp", "quantization": "dtype"}.get(name, name))
    if name == "speculative_tokens" and word.isdecimal():  # It is brought within our limit later.
        return int(word)
    if field and field.type in ("integer", "number") and isinstance(value, str):
        with suppress(AmbiguousNumberError):
            value = typed_number(value, is_integer=field.type == "integer")
    if field and name != "model":
        checked = field.check(True if field.type == "boolean" and word == "true" else value)
        # A run is stored as JSON.
        return value if name == "prefill" else checked
    if name != "gpu":
        raise InputError(name, f"A run has no {name}.")
    parse_gpu(value)
    return value


def _checked(name: str, value: Any) -> object:
    """Equal for two spellings of one value."""
    if name == "gpu":
        return parse_gpu(value)[0].name
    return _FIELDS[name].check(value) if name in _FIELDS and isinstance(value, str) else value


def _model(own: object, given: object, notes: list[Notice]) -> object:
    """A result's model is often a served name or another machine's path, so the user's stands for it."""
    if given is None:
        try:
            resolve_model(own, local=True)
        except InputError as error:
            cause = error.message if own else "The result names no model."
            raise InputError("model", f"{cause} Give the model that ran with --llm.", error.code) from error
        return own
    with suppress(InputError):
        known, asked = resolve_model(own, local=False), resolve_model(given, local=True)
        if (known.hidden, known.layers, known.experts) != (asked.hidden, asked.layers, asked.experts):
            notes.append(_overrides("model", known.name, "--llm"))
            return own
    return given


def _is_quantised(model: object) -> bool:
    with suppress(InputError):  # It is raised again when the run is predicted.
        return resolve_model(model, local=True).quantisation is not None
    return False


def _speculation(tokens_per_step: float, drafted: int | None, notes: list[Notice]) -> dict[str, float]:
    """Engines give the share of all drafts that were kept. Ours is each one's chance, given those before."""
    most = int(_FIELDS["speculative_tokens"].maximum)
    taken = min(drafted or int(tokens_per_step), most)
    if taken != drafted:
        notes.append(
            Notice("run_assumed", f"Its speculative decoding is taken to draft {taken} tokens a step.")
        )
    rates = np.linspace(0, 1, 1001)
    rate = np.interp(tokens_per_step, sum(rates**kept for kept in range(taken + 1)), rates)
    return {"speculative_tokens": taken, "acceptance_rate": round(float(rate), 4)}
