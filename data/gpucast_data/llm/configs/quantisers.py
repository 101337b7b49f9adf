"""Each quantiser's config, as rules that say which modules take which format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucast_data.llm.architecture import Format, usual_format
from gpucast_data.llm.configs.config import Config, cannot_model
from gpucast_data.llm.configs.module_names import Matching
from gpucast_data.schema.errors import InputError, shown

MAX_NAMES = 200_000
MAX_NAME_CHARS = 4096
_SCALE_BYTES = 2
# The weights' kind and bits, their usual group, and the activations' bits.
_MODELOPT = {
    "FP8": ("float", 8, 0, 8),
    "FP8_PER_CHANNEL_PER_TOKEN": ("float", 8, 0, 8),
    "W8A16_FP8": ("float", 8, 0, 16),
    "MXFP8": ("float", 8, 32, 8),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD"), ("float", 4, 16, 4)),
    "W4A16_NVFP4": ("float", 4, 16, 16),
    "W4A8_NVFP4_FP8": ("float", 4, 16, 8),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4"), ("float", 4, 32, 16)),
    "W4A8_MXFP4_FP8": ("float", 4, 32, 8),
    "W4A16_AWQ": ("int", 4, 128, 16),
    "W4A8_AWQ": ("int", 4, 128, 8),
    "W8A16": ("int", 8, 0, 16),
    "INT8_PB_WO": ("int", 8, 128, 16),
    "W8A8_SQ_PER_CHANNEL": ("int", 8, 0, 8),
}
_TORCHAO = {
    "Int4WeightOnlyConfig": ("int", 4, 128, 16),
    "Float8DynamicActivationInt4WeightConfig": ("int", 4, 128, 8),
    "Int8WeightOnlyConfig": ("int", 8, 0, 16),
    "Int8DynamicActivationInt8WeightConfig": ("int", 8, 0, 8),
    "Float8WeightOnlyConfig": ("float", 8, 0, 16),
    "Float8DynamicActivationFloat8WeightConfig": ("float", 8, 0, 8),
    "NVFP4WeightOnlyConfig": ("float", 4, 16, 16),
    "NVFP4DynamicActivationNVFP4WeightConfig": ("float", 4, 16, 4),
}


class FormatRule(NamedTuple):
    """The first rule that picks a module decides. With no ``entries`` it picks all but the head."""

    stored: Format | None
    entries: Sequence[str] | None = None
    how: Matching = "exact"
    experts_only: bool = False
    # It picks the modules that its entries do not.
    inverted: bool = False


def rules_of(config: Config, method: str) -> list[FormatRule]:
    if method not in _READERS:
        raise _unknown(config, "method")
    return list(_READERS[method](config))


def _unknown(config: Config, fact: str) -> InputError:
    return cannot_model(
        f"the quantisation with {config.key(fact)} {shown(config.value(fact))}. "
        "Leave quantization_config out and give the nearest dtype."
    )


def _format(
    config: Config, kind: str, bits: int, group: int, input_bits: int, zero_bits: int = 0
) -> Format | None:
    """A ``group`` of 0 or -1 is one scale for a whole column, which weighs nothing."""
    if bits >= 16:
        return None
    narrow, block = 0 < input_bits <= 8, (1, max(group, 1))
    if kind == "int" and 2 <= bits <= 8:
        dtype = ("int8_wo", "int8")[narrow] if bits > 4 else ("int4", "int4_fp8")[narrow]
        return Format(dtype, dtype, bits / 8 + (group > 0) * (_SCALE_BYTES + zero_bits / 8) / block[1], block)
    if bits == 8:
        # Early releases of compressed-tensors wrote the block as text.
        sides = [128, 128] if config.value("block") == "128x128" else config.numbers("block")
        if sides and len(sides) == 2 and min(sides) > 0:
            stored = Format("fp8_block", "fp8_block", 1 + 4 / (sides[0] * sides[1]), (sides[0], sides[1]))
        else:
            stored = usual_format("mxfp8" if group == 32 else "fp8")
        return stored if narrow else stored._replace(kernel="int8_wo")
    if bits == 4 and group == 32:
        return usual_format("mxfp4")._replace(
            kernel={4: "mxfp4_fp4"}.get(input_bits, "mxfp4_fp8") if narrow else "mxfp4"
        )
    if bits == 4:
        return usual_format("nvfp4")._replace(kernel={4: "nvfp4", 8: "int4_fp8"}.get(input_bits, "int4"))
    raise _unknown(config, "bits" if config.value("bits") else "number_type")


def _group(config: Config, usual: int) -> int:
    return config.size("group", usual, minimum=-1)


def _names(config: Config, fact: str) -> list[str]:
    given = config.value(fact) or []
    listed = given.split(",") if isinstance(given, str) else given
    if isinstance(listed, list) and len(listed) <= MAX_NAMES:
        names = [name for item in listed for name in (item if isinstance(item, list) else [item])]
        if all(isinstance(name, str) and len(name) <= MAX_NAME_CHARS for name in names):
            return [name for name in dict.fromkeys(names) if name]
    raise config.refusal(fact, f"a list of at most {MAX_NAMES:,} names of modules")


def _each(config: Config, fact: str, known: Mapping[str, object]) -> Iterator[tuple[str, Config]]:
    """The objects in an object, by their keys."""
    if not (section := config.section(fact, {})):
        return
    for name, given in section.source.items():
        if (
            len(section.source) > MAX_NAMES
            or len(name) > MAX_NAME_CHARS
            or not isinstance(given or {}, Mapping)
        ):
            raise config.refusal(fact, f"an object of at most {MAX_NAMES:,} objects")
        yield name, section.within(given or {}, known, name)


def _spared(config: Config, how: Matching) -> FormatRule:
    return FormatRule(None, _names(config, "spared"), how)


def _fp8(config: Config) -> Iterator[FormatRule]:
    method, algorithm = config.word("method").lower(), config.word("expert_algorithm")
    # Where ModelOpt has quantised only the experts again, its list names what it left in FP8.
    if not algorithm:
        yield _spared(config, "transformers")
    else:
        yield FormatRule(_algorithm(replace(config, own={"algorithm": algorithm})), experts_only=True)
    if method == "w4afp8":
        yield FormatRule(_format(config, "int", 4, _group(config, 128), 8), experts_only=True)
        config = replace(config, known={"block": [128, 128]})
    if config.word("expert_dtype") in ("fp4", "mxfp4"):
        yield FormatRule(usual_format("mxfp4"), experts_only=True)
    micro = method == "mxfp8" or config.value("block") == [1, 32]
    yield FormatRule(usual_format("mxfp8") if micro else _format(config, "float", 8, 0, 8))


def _mxfp4(config: Config) -> Iterator[FormatRule]:
    """gpt-oss's format exists only for experts."""
    yield _spared(config, "transformers")
    yield FormatRule(usual_format("mxfp4"), experts_only=True)


def _bitsandbytes(config: Config) -> Iterator[FormatRule]:
    yield _spared(config, "transformers")
    scale_bytes = 1 if config.flag("double_quantised") else 4
    four_bit = Format("int4", "int4", 0.5 + scale_bytes / 64, (1, 1))
    yield FormatRule(four_bit if config.flag("four_bit") else usual_format("int8"))


def _packed(config: Config) -> Format | None:
    """AWQ and GPTQ store zero points, even for symmetric weights. auto-round also writes floats."""
    bits, kind = config.size("bits", 4), config.word("number_type", "int")
    if "int" in kind or bits >= 16:
        return _format(config, "int", bits, _group(config, 128), config.count("input_bits"), zero_bits=bits)
    if isinstance(sides := config.value("group"), list):
        return _format(replace(config, own={"block": sides}), "float", bits, 0, 8)
    return _format(config, "float", bits, _group(config, 0), config.size("input_bits", 16))


def _awq_or_gptq(config: Config) -> Iterator[FormatRule]:
    yield _spared(config, "substring")
    rounded = "round" in config.word("method").lower()
    usual = {fact: config.value(fact) for fact in ("bits", "group", "number_type", "input_bits")}
    for pattern, own in _each(config, "by_module", usual):
        stored = None if pattern.startswith("-:") else _packed(own)
        yield FormatRule(
            stored, [pattern.removeprefix("-:").removeprefix("+:")], "search" if rounded else "start"
        )
    if config.flag("quantised_head"):
        yield FormatRule(_packed(config), ["lm_head"])
    # vLLM takes experts as quantised where the list says nothing of any.
    if only := _names(config, "only"):
        yield FormatRule(
            None,
            only + [".experts"] * (not rounded and "experts" not in "".join(only)),
            "substring",
            inverted=True,
        )
    yield FormatRule(_packed(config))


def _scheme(scheme: Config) -> Format | None:
    """As compressed-tensors and Quark describe one."""
    weights, inputs = _stage(scheme, "weights"), _stage(scheme, "inputs")
    if not weights:
        return None
    kind, bits = _number(weights)
    zero_bits = 0 if weights.flag("symmetric", True) else bits
    return _format(weights, kind, bits, _group(weights, 0), _number(inputs)[1] if inputs else 16, zero_bits)


def _stage(scheme: Config, fact: str) -> Config | None:
    """Quark lists the stages where it quantises twice. The narrowest is what is stored."""
    stages = scheme.value(fact)
    if isinstance(stages, list) and stages and all(isinstance(stage, Mapping) for stage in stages):
        return min((scheme.within(stage, {}, fact) for stage in stages), key=lambda stage: _number(stage)[1])
    return scheme.section(fact, {})


def _number(config: Config) -> tuple[str, int]:
    """From a type and its bits, or from a name such as fp8_e4m3."""
    name = config.word("number_type", "int")
    bits = next((bits for bits in (16, 8, 6, 4, 3, 2) if name.partition("_")[0].endswith(str(bits))), None)
    return "int" if "int" in name else "float", config.size("bits", bits)


def _compressed_tensors(config: Config, how: Matching = "exact") -> Iterator[FormatRule]:
    yield _spared(config, how)
    targets: dict[str, Format | None] = {}
    for _, scheme in _each(config, "schemes", {"targets": ["Linear"]}):
        targets |= dict.fromkeys(_names(scheme, "targets"), _scheme(scheme))
    # A module's own name wins, then the patterns in alphabetical order, then its class.
    for target in sorted(targets, key=lambda target: (target.startswith("re:"), target)):
        if target in ("RoutedExperts", "FusedMoE"):
            yield FormatRule(targets[target], experts_only=True)
        elif target != "Linear":
            yield FormatRule(targets[target], [target], how)
    if "Linear" in targets:
        yield FormatRule(targets["Linear"])


def _algorithm(config: Config) -> Format | None:
    algorithm = config.word("algorithm").upper()
    if algorithm in ("FP8_PB_WO", "FP8_PB", "FP8_BLOCK_SCALES"):
        return usual_format("fp8_block")
    if algorithm not in _MODELOPT:
        raise _unknown(config, "algorithm")
    kind, bits, group, input_bits = _MODELOPT[algorithm]
    return _format(
        config, kind, bits, _group(config, group) if kind == "int" and group else group, input_bits
    )


def _modelopt(config: Config) -> Iterator[FormatRule]:
    yield _spared(config, "substring_or_glob")
    if config.word("algorithm").upper() not in ("MIXED_PRECISION", ""):
        yield FormatRule(_algorithm(config))
    elif config.value("by_module"):
        yield from (
            FormatRule(_algorithm(own), [name], "path") for name, own in _each(config, "by_module", {})
        )
    elif config.word("algorithm") and not config.value("schemes"):
        raise config.refusal("by_module", "each module's format, as in the checkpoint's hf_quant_config.json")
    else:
        yield from _compressed_tensors(config, "substring_or_glob")


def _quark(config: Config) -> Iterator[FormatRule]:
    yield _spared(config, "glob")
    yield from (FormatRule(_scheme(own), [name], "glob") for name, own in _each(config, "by_module", {}))
    if not (usual := config.section("usual_scheme", {})):
        raise config.refusal("usual_scheme", "an object")
    yield FormatRule(_scheme(usual))


def _torchao_format(config: Config) -> Format | None:
    if not config.source:
        return None
    if (name := config.word("torchao_class")) not in _TORCHAO:
        raise _unknown(config, "torchao_class")
    kind, bits, group, input_bits = _TORCHAO[name]
    if (settings := config.section("torchao_settings", {})) and kind == "int":
        group = _group(settings, group)
    return _format(config, kind, bits, group, input_bits, zero_bits=16 * (name == "Int4WeightOnlyConfig"))


def _torchao(config: Config) -> Iterator[FormatRule]:
    yield _spared(config, "path")
    if not (chosen := config.section("torchao", {})):
        raise config.refusal("torchao", "an object")
    settings = chosen.section("torchao_settings", {})
    if not settings or not chosen.word("torchao_class").endswith("FqnToConfig"):
        yield FormatRule(_torchao_format(chosen))
        return
    formats = {name: _torchao_format(own) for name, own in _each(settings, "torchao_modules", {})}
    usual = formats.pop("_default", None)
    for name in sorted(formats, key=lambda name: name.startswith("re:")):
        yield FormatRule(formats[name], [f"re:(?:{name[3:]})$" if name.startswith("re:") else name], "path")
    yield FormatRule(usual)


_READERS: dict[str, Callable[[Config], Iterator[FormatRule]]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "w4afp8"), _fp8),
    **dict.fromkeys(("awq", "gptq", "auto-round", "intel/auto-round"), _awq_or_gptq),
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "torchao": _torchao,
}
