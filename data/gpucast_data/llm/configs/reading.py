"""From a Hugging Face config to an :class:`Architecture`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_data.llm.architecture import Architecture, Layer, LayerGroup
from gpucast_data.llm.configs.config import Config, cannot_model, family, table
from gpucast_data.llm.configs.heads import class_name, read_head
from gpucast_data.llm.configs.layer_kinds import layer_kinds
from gpucast_data.llm.configs.layers import build_layer, has_norm_bias
from gpucast_data.llm.configs.quantisation import quantised
from gpucast_data.llm.configs.towers import is_text_alone, tower_parameters
from gpucast_data.llm.mixers import CompressedAttention, Heads
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice

MAX_PARAMETERS = 10**14
MAX_GROUPS = 256
_NO_LIMIT = 2**31
# These kinds of RoPE scaling are in max_position_embeddings already.
_SCALED_ALREADY = (
    "su",
    "longrope",
    "llama3",
    "yarn",
    "deepseek_yarn",
    "deepseek_llama_scaling",
    "proportional",
)


def read_config(source: Mapping[str, Any], facts: Mapping[str, Any] | None = None) -> Architecture:
    """The architecture in the object of a ``config.json``. A built-in model gives ``facts`` in its place."""
    model_type = _model_type(Config(source, facts or {}))
    outer = Config(source, family(model_type) | dict(facts or {}))
    text = _language_model(outer, facts or {})
    for config in (outer, text):
        _refuse_unmodelled(config)
    head = read_head(outer, text)
    text = _with_direction(text, outer, generates=head.generates)
    hidden, tied = text.size("hidden"), head.logits and _is_tied(outer, text)
    numbered = layer_kinds(text)
    if not numbered:
        raise text.refusal("layers", "at least 1, without the layers that hold nothing")
    built = {kind: build_layer(text, kind) for kind in dict.fromkeys(kind for _, kind in numbered)}
    stored = quantised(
        outer, text, [(number, built[kind]) for number, kind in numbered], own_head=head.logits and not tied
    )
    numbers = {layer: number for number, layer in enumerate(dict.fromkeys(stored.layers))}
    if len(numbers) > MAX_GROUPS:
        raise InputError("model", f"The config makes over {MAX_GROUPS} kinds of layer.", "too_large")
    order = bytes(numbers[layer] for layer in stored.layers)
    towers = outer.known.get("towers") or tower_parameters(outer, text)
    whole_items = text.value("bidirectional") == "vision" or not outer.flag("items_if_bidirectional")
    model = Architecture(
        name=model_type,
        model_type=model_type,
        remote_code=outer.flag("remote") and (facts is not None or "auto_map" in source),
        drafts_itself=bool(text.count("draft_layers") or outer.count("draft_layers")),
        generates=head.generates,
        hidden=hidden,
        vocab=text.size("vocab"),
        outputs=head.outputs,
        groups=tuple(LayerGroup(layer, order.count(number)) for layer, number in numbers.items()),
        order=order,
        tied_embeddings=tied,
        other_parameters=head.parameters + _other_parameters(text, len(order), head.outputs * (not tied)),
        tower_parameters=towers,
        whole_item_tokens=outer.count("item_tokens") if whole_items and towers else 0,
        max_positions=_max_positions(text),
        plain_dtype=_plain_dtype(outer.word("dtype") or text.word("dtype")),
        quantisation=stored.quantisation,
        kv_dtype=stored.kv_dtype,
    )
    if model.parameters > MAX_PARAMETERS:
        keys = ", ".join(text.key(fact) for fact in ("layers", "hidden", "ffn", "experts"))
        message = f"The config has {model.parameters:.1e} parameters, over the limit of 1e14. Check {keys}."
        raise InputError("model", message, "too_large")
    return replace(model, warnings=(*head.warnings, *stored.warnings, *_caveats(outer, text, list(numbers))))


def _model_type(config: Config) -> str:
    families, model_type, named = table("families"), config.word("type"), class_name(config)
    if not model_type and named:
        stem = named.partition("For")[0].removesuffix("Model").removesuffix("LMHead").lower()
        model_type = next((known for known in families if known.replace("_", "") == stem), named)
    if not model_type:
        raise config.refusal("type", "the model's family, such as 'llama'")
    if model_type not in families:
        also = f" ({shown(named)})" if named and named != model_type else ""
        nested = config.value("text")
        alone = isinstance(nested, Mapping) and str(nested.get("model_type")) in families
        advice = f" For the language model alone, give the object in {config.key('text')}." * alone
        raise cannot_model(
            f"the architecture {shown(model_type)}{also}, named by "
            f"{config.key('type')}. docs/llm-models.md lists those that it can.{advice}"
        )
    return model_type


def _language_model(outer: Config, facts: Mapping[str, Any]) -> Config:
    if not (inner := outer.known.get("inner")):
        return outer
    if nested := outer.section("text", {"type": inner}):
        known = family(inner if outer.flag("one_inner") else _model_type(nested))
        return replace(nested, known=known | known.get("nested", {}))
    # Older multimodal configs keep the language model's keys at the top.
    return replace(outer, known=family(inner) | dict(facts))


def _with_direction(text: Config, outer: Config, *, generates: bool) -> Config:
    """An embedding model may be a decoder whose tokens see each other both ways, as an encoder's do."""
    two_way = text.value("bidirectional") in (True, "all")
    if not generates:
        return replace(text, own={"encoder": True}) if two_way or not text.flag("causal", True) else text
    if text.flag("encoder"):
        raise cannot_model(f"{shown(class_name(outer))}, an encoder that generates.")
    if two_way and text.count("window"):
        raise text.refusal("bidirectional", "false in a model that generates")
    return text


def _refuse_unmodelled(config: Config) -> None:
    read = " ".join(config.known["keys"].values()).split()
    for key, harmless in table("spellings")["unmodelled"].items():
        value = config.source.get(key)
        if value not in (None, harmless) and (value or harmless is True) and key not in read:
            raise cannot_model(f"a {config.word('type')} with {config.path}{key} {shown(value)}.")


def _is_tied(outer: Config, text: Config) -> bool:
    """The top of a multimodal config decides if it says. In older ones the language model's config did."""
    inner = text.flag("tied")
    return outer.flag("tied", inner) or (inner and outer.flag("inherits_tied"))


def _max_positions(config: Config) -> int | None:
    """The longest request that vLLM takes."""
    limits = (config.count("positions"), config.count("trained_positions"))
    # Tokenizers write 1e30 for no limit, and some configs copy it.
    stated = config.count("stated_positions")
    positions = stated if 0 < stated < _NO_LIMIT else min(filter(None, limits), default=0)
    # transformers saves RoPE's settings under old and new keys at once, which is no cause for a warning.
    factor, rope = 1.0, replace(config, heeded={}).section("rope", {})
    if rope and not config.flag("scaled_positions"):
        by_kind = [rope.within(v, {}, kind) for kind, v in rope.source.items() if isinstance(v, Mapping)]
        for scaling in by_kind or [rope]:
            if scaling.word("rope_type") not in _SCALED_ALREADY:
                factor = scaling.ratio("rope_factor", factor)
    return max(int(positions * factor) - config.count("unused_positions"), 0) or None


def _other_parameters(config: Config, layers: int, head_rows: int) -> int:
    hidden, streams = config.size("hidden"), config.count("streams")
    norms = config.size("last_norms", 1, minimum=0) if config.flag("norms_first", True) else 0
    norms += 2 * bool(config.count("residual_block"))
    rows = norms * (1 + has_norm_bias(config)) + config.count("extra_rows")
    if config.flag("learned_positions"):
        rows += config.size("positions")
    total = rows * hidden + config.count("position_buckets") * config.count("heads")
    if rank := config.count("stream_rank"):
        total += streams * hidden * (2 * rank + 1)
    elif streams and config.flag("weighs_last_streams", True):
        total += streams * (streams * hidden + 1) + 1
    if (width := config.size("embedding_width", hidden)) != hidden:
        # OPT-350M keeps narrower tables, and projects to and from them.
        total += 2 * width * hidden - (config.size("vocab") + head_rows) * (hidden - width)
    if width := config.count("layer_input_width"):
        total += width * (layers * (config.count("layer_input_vocab") + hidden) + 1)
    return total


def _plain_dtype(word: str) -> str:
    """Engines and trainers compute in 16 bits, even from a checkpoint in 32."""
    word = word.removeprefix("torch.")
    return "fp16" if DTYPE_ALIASES.get(word, word) == "fp16" else "bf16"


def _caveats(outer: Config, text: Config, layers: list[Layer]) -> Iterator[Notice]:
    if "inner" in outer.known:
        yield Notice(
            "text_only", "Only text is counted. Encoding images, video or audio takes more time and memory."
        )
        assumed = outer.source and not (outer.flag("optional_vision") or is_text_alone(outer))
        if assumed and outer.value("vision") is None:
            yield Notice(
                "config_assumed",
                "The config has no vision_config, so its vision encoder is counted at the default sizes.",
            )
        tied = text.flag("tied")
        if outer.source and outer.value("tied") is None and tied != outer.flag("tied_in_transformers", tied):
            yield Notice(
                "config_assumed",
                f"The config has no tie_word_embeddings at its top, so the head is counted as "
                f"{'tied to' if tied else 'apart from'} the embeddings, as in its language model.",
            )
    for sense in ("vision", "audio"):
        if outer.value(sense) and not outer.word(f"{sense}_tower"):
            yield Notice(
                "not_modelled",
                f"The encoder in {outer.key(sense)} is not counted: neither its weights nor its work.",
            )
    mixers = [layer.mixer for layer in layers]
    if any(isinstance(mixer, CompressedAttention) for mixer in mixers):
        yield Notice(
            "approximated",
            "Compressed attention is timed as latent attention to as many keys. Pooling them is not timed.",
        )
    if any(isinstance(mixer, Heads) and mixer.indexer for mixer in mixers):
        yield Notice(
            "approximated",
            "Sparse attention is timed as dense attention to as many keys. Ranking them is not timed.",
        )
    if text.count("streams") or text.count("residual_block"):
        yield Notice(
            "approximated",
            "The model mixes several residual streams. Only the weights that do so are counted.",
        )
    if unheeded := [key for key, heeded in outer.heeded.items() if not heeded]:
        yield Notice(
            "unused_key",
            f"gpucast did not use the config's {', '.join(unheeded)}, "
            "which this kind of model ignores or another key overrides.",
        )
