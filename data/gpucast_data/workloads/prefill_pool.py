"""The ``prefill`` field of a serving query: a pool of servers that only read prompts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gpucast_data.fields import declare, fields_of, read_fields, size
from gpucast_data.gpus import resolve_gpu
from gpucast_data.io.cells import field_value
from gpucast_data.io.json_text import parse_json
from gpucast_data.io.money import price_field
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice
from gpucast_data.workloads.cluster import MAX_GPUS, ways

Phase = Literal["both", "prefill", "decode"]

_EXAMPLE = "replicas=2,tp=4"
# A comma inside a number has no name after it.
_NEXT_PAIR = re.compile(r"[\s,;]+(?=[A-Za-z][\w-]*\s*[=:])")


def _named_gpu(value: object) -> object:
    resolve_gpu(value)
    return value


@dataclass(frozen=True, kw_only=True)
class PrefillPool:
    """What it does not state, such as the model, the engine and the formats, is the decode pool's."""

    replicas: int = size("Servers that only prefill.", 1, maximum=MAX_GPUS)
    tp: int = ways("GPUs that split each layer.")
    pp: int = ways("Pipeline stages.")
    dp: int = ways("Groups of tp GPUs, each with its own requests' attention.")
    ep: int = ways("Ways that the experts are dealt out.")
    gpu: str | Mapping[str, object] | None = declare(
        "object",
        "Its GPU's name or spec sheet. By default the decode pool's.",
        None,
        parse=_named_gpu,
        schema={"type": ["string", "object"]},
    )
    max_batched_tokens: int | None = size(
        "The most prompt tokens in a step. By default the engine's.", None, minimum=16, maximum=2**24
    )
    usd_per_gpu_hour: float | None = price_field("The price of one of its GPUs.")

    @property
    def gpus(self) -> int:
        return self.replicas * self.tp * self.pp * self.dp

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What was assumed of its GPU."""
        return () if self.gpu is None else resolve_gpu(self.gpu)[1]


PREFILL_FIELDS = fields_of(PrefillPool)


def can_hand_over(prefill_tp: int, decode_tp: int) -> bool:
    return prefill_tp % decode_tp == 0 or decode_tp % prefill_tp == 0


def prefill_field() -> Any:
    properties = {name: field.json_schema() for name, field in PREFILL_FIELDS.items()}
    return declare(
        "object",
        f"A separate pool for prompts, like {_EXAMPLE}. It takes {', '.join(PREFILL_FIELDS)}. "
        "The other fields are then the decode pool's.",
        None,
        parse=read_prefill,
        schema={"type": ["object", "string"], "properties": properties, "additionalProperties": False},
    )


def read_prefill(value: object) -> PrefillPool:
    """From an object, its JSON, or the pairs that a flag or a cell holds."""
    if isinstance(value, PrefillPool):
        return value
    try:
        given = prefill_pairs(value) if isinstance(value, str) else value
        if isinstance(given, Mapping):
            return PrefillPool(**read_fields(PREFILL_FIELDS, given, "prefill"))
    except InputError as error:
        raise error.about("In prefill", f"prefill.{error.field}".removesuffix(".prefill")) from error
    raise InputError("prefill", f"prefill must be an object, or pairs like {_EXAMPLE}, got {shown(value)}.")


def prefill_pairs(text: str) -> object:
    """The unchecked fields in a text. None if it is not made of pairs."""
    text = text.strip()
    if text.startswith('{"'):
        return parse_json(text, "prefill")
    given: dict[str, object] = {}
    # pandas writes a mapping into a cell as Python prints it.
    for pair in _NEXT_PAIR.split(re.sub("[{}'\"]", "", text).strip(" ,;")):
        if not (match := re.fullmatch(r"([\w-]+)\s*[=:]\s*(.+)", pair)):
            return None
        name = match[1].lower().replace("-", "_")
        if name in given:
            raise InputError(name, f"{name} is given twice. Keep one.")
        given[name] = field_value(PREFILL_FIELDS[name], match[2]) if name in PREFILL_FIELDS else match[2]
    return given
