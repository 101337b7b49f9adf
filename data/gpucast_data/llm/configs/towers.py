"""The parameters of the vision and audio encoders in multimodal models, with their projectors."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from math import prod

from gpucast_data.llm.configs.config import Config, family
from gpucast_data.llm.configs.heads import class_name
from gpucast_data.llm.configs.layer_kinds import LayerKind
from gpucast_data.llm.configs.layers import build_layer

_ANY_TOWER = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model", "pixtral")


def is_text_alone(outer: Config) -> bool:
    """A multimodal family's class for text loads no encoder."""
    return class_name(outer).endswith("ForCausalLM") and not outer.flag("remote")


def tower_parameters(outer: Config, text: Config) -> int:
    """The parameters of the encoders that a multimodal config describes."""
    if is_text_alone(outer):
        return 0
    total = 0
    for sense in ("vision", "audio"):
        if tower := tower_of(outer, sense):
            projector = _PROJECTORS[outer.word(f"{sense}_projector")]
            total += _encoder(tower) + projector(tower, outer, text.size("hidden"))
    if crossing := [index for index in text.numbers("cross_layers") or () if index < text.size("layers")]:
        layer = build_layer(replace(text, own={"qk_norm": "head"}), LayerKind("full", "mlp"))
        total += len(crossing) * (layer.dense_parameters() + 2)
    return total


def tower_of(outer: Config, sense: str) -> Config | None:
    """The encoder for ``vision`` or ``audio``, if the model has one."""
    if not (kind := outer.word(f"{sense}_tower")):
        return None
    given = outer.section(sense, {})
    if given is None and outer.flag("optional_vision"):
        return None
    given = given or outer.within({}, {}, outer.key(sense))
    if outer.flag("any_tower") and given.word("type"):
        kind = given.word("type")
        if kind not in _ANY_TOWER:
            raise given.refusal("type", f"one of {', '.join(_ANY_TOWER)}")
    return replace(given, known=family(kind, "towers"))


def feed_forward_width(tower: Config) -> int:
    return tower.settled("ffn", tower.count("ffn") or int(tower.ratio("ffn_ratio", 4) * tower.size("hidden")))


def _chain(*widths: int, bias: bool = True) -> int:
    """The parameters of linear layers, one after another."""
    return sum((inputs + bias) * outputs for inputs, outputs in pairwise(widths))


def area(tower: Config, fact: str) -> int:
    """A fact that is a square's side, or a height and a width, as an area."""
    sides = tower.numbers(fact) if isinstance(tower.value(fact), list) else None
    return prod(sides[:2]) if sides else tower.size(fact) ** 2


def _patches(tower: Config) -> int:
    if isinstance(tower.value("image"), list):
        return area(tower, "image") // max(area(tower, "patch"), 1)
    return (tower.size("image") // tower.size("patch")) ** 2


def _layer(tower: Config) -> int:
    hidden, gated, ffn = tower.size("hidden"), tower.flag("gated"), feed_forward_width(tower)
    queries = keys = tower.size("attention_width", hidden)
    vectors = tower.size("norms") * hidden + 2 * hidden * tower.flag("uses_qk_norm")
    if "kv_heads" in tower.known:
        heads = tower.size("heads")
        head_dim = tower.size("head_dim", hidden // heads) if "head_dim" in tower.known else hidden // heads
        queries, keys = heads * head_dim, tower.size("kv_heads", heads) * head_dim
    if tower.flag("head_norms"):
        vectors += 2 * queries // tower.size("heads")
    qkv_bias = tower.flag("qkv_bias")
    vectors += qkv_bias * (queries + 2 * keys) + tower.flag("out_bias", qkv_bias) * hidden
    vectors += tower.flag("mlp_bias") * ((1 + gated) * ffn + hidden)
    return hidden * (2 * queries + 2 * keys + (2 + gated) * ffn) + vectors


def _encoder(tower: Config) -> int:
    """The embedding of patches and their positions, the transformer layers, and the norms around them."""
    if "layers" not in tower.known:
        return 0
    hidden = tower.size("hidden")
    pixels = tower.size("channels", 3) * tower.size("frames", 1) * area(tower, "patch")
    positions = tower.count("patch_positions") * tower.size("position_tables", 1)
    if tower.flag("learned_positions"):
        positions = _patches(tower)
    elif "grid_height" in tower.known:
        positions = tower.size("grid_height") * tower.size("grid_width")
    rows = pixels + tower.flag("patch_bias") + positions + tower.count("extra_rows")
    # The head that pools is a layer with a learned query in place of its first norm.
    layers = tower.size("layers") + tower.count("global_layers") + tower.flag("pooling_head")
    return (rows - tower.flag("pooling_head")) * hidden + layers * _layer(tower)


def _merged(tower: Config, config: Config) -> int:
    """The width of the neighbouring patches that make one token."""
    return tower.size("hidden") * area(config, "merge")


def _llava(tower: Config, outer: Config, text_hidden: int) -> int:
    features = outer.value("feature_layers")
    width = tower.size("hidden") * (len(features) if isinstance(features, list) else 1)
    total = _chain(width, text_hidden, text_hidden, bias=outer.flag("projector_bias"))
    if "merge" in outer.known:
        total += tower.size("hidden") * (1 + _merged(tower, outer))
    return total + text_hidden * outer.flag("newline")


def _qwen(tower: Config, outer: Config, text_hidden: int) -> int:
    merged, extra = _merged(tower, tower), len(tower.numbers("extra_mergers") or ())
    return (1 + extra) * _chain(merged, merged, tower.size("tower_output")) + 2 * extra * merged


def _glm(tower: Config, outer: Config, text_hidden: int) -> int:
    width = tower.size("tower_output")
    return _chain(_merged(tower, tower), width) + width * (width + 2 + 3 * tower.size("projector_width"))


def _llama4(tower: Config, outer: Config, text_hidden: int) -> int:
    adapter = tower.size("ffn") * tower.size("projector_width") + tower.size("projector_output") ** 2
    return adapter + tower.size("tower_output") * text_hidden


def _mllama(tower: Config, outer: Config, text_hidden: int) -> int:
    ratios = tower.value("aspect_ratios")
    tiles = (1 + (len(ratios) if isinstance(ratios, list) else 8)) * tower.size("tiles")
    gates = 3 + 2 * tower.count("global_layers")
    return (
        tiles * (_patches(tower) + 3) * tower.size("hidden")
        + gates
        + _chain(tower.size("tower_output"), text_hidden)
    )


def _moonvit(tower: Config, outer: Config, text_hidden: int) -> int:
    merged = _merged(tower, tower)
    if tower.word("projector_type") == "patchmergerv2":
        return _chain(merged, merged, text_hidden, bias=False) + text_hidden
    return 2 * outer.size("projector_norm", tower.size("hidden")) + _chain(merged, merged, text_hidden)


def _cohere(tower: Config, outer: Config, text_hidden: int) -> int:
    merged, width = _merged(tower, outer), outer.size("projector_width", text_hidden)
    return _chain(merged, width) + _chain(width // 2, text_hidden) + 2 * merged * outer.flag("projector_norm")


def _lfm(tower: Config, outer: Config, text_hidden: int) -> int:
    merged = _merged(tower, outer)
    layers = _chain(merged, outer.size("projector_width"), text_hidden, bias=outer.flag("projector_bias"))
    return layers + 2 * merged * outer.flag("projector_norm")


def _internvl(tower: Config, outer: Config, text_hidden: int) -> int:
    hidden = tower.size("hidden")
    merged = hidden * int(1 / outer.ratio("downsample", 0.5)) ** 2
    biases = 2 * tower.size("layers") * (tower.word("norm_type", "layer_norm") == "layer_norm")
    rows = biases + 2 * (not tower.flag("mean_pooling", True)) + tower.flag("mask_token")
    return rows * hidden + 2 * merged + _chain(merged, text_hidden, text_hidden)


def _minimax(tower: Config, outer: Config, text_hidden: int) -> int:
    width, merged = outer.size("projector_width"), text_hidden * area(tower, "merge")
    return _chain(tower.size("hidden"), width, text_hidden) + _chain(merged, width, text_hidden)


def _muse(tower: Config, outer: Config, text_hidden: int) -> int:
    width = outer.size("projector_width")
    return _chain(outer.size("tower_output"), width, width, text_hidden, bias=False)


def _step(tower: Config, outer: Config, text_hidden: int) -> int:
    """Two convolutions of 3 by 3 that each double the width."""
    hidden = tower.size("hidden")
    halving = _chain(9 * hidden, 2 * hidden) + _chain(18 * hidden, 4 * hidden)
    return halving + _chain(4 * hidden, text_hidden, bias=outer.flag("projector_bias"))


def _conformer(tower: Config, outer: Config, text_hidden: int) -> int:
    """Gemma 4's audio encoder: two feed-forward blocks, attention and a convolution in each layer."""
    hidden, output = tower.size("hidden"), tower.size("tower_output")
    first, second, *_ = [*(tower.numbers("conv_channels") or ()), 128, 32]
    layer = hidden * (24 * hidden + 9 + tower.size("conv")) + hidden // tower.size("heads")
    subsampling = 10 * first + second * (9 * first + 1 + first // 4 * hidden)
    return (
        tower.size("conformer_layers") * layer + subsampling + _chain(hidden, output) + output * text_hidden
    )


def _patches_alone(tower: Config, outer: Config, text_hidden: int) -> int:
    """Gemma 4's unified models embed patches with no encoder."""
    pixels, width = 3 * area(tower, "patch") * area(tower, "merge"), tower.size("hidden")
    embedding = 2 * pixels + _chain(pixels, width) + width * (4 + 2 * tower.size("patch_positions"))
    return embedding + tower.size("tower_output") * text_hidden


_PROJECTORS: dict[str, Callable[[Config, Config, int], int]] = {
    "matrix": lambda tower, outer, text_hidden: tower.size("hidden") * text_hidden,
    "gemma3": lambda tower, outer, text_hidden: tower.size("hidden") * (text_hidden + 1),
    "paligemma": lambda tower, outer, text_hidden: _chain(tower.size("hidden"), text_hidden),
    "idefics": lambda tower, outer, text_hidden: _merged(tower, outer) * text_hidden,
    "llava": _llava,
    "qwen": _qwen,
    "glm": _glm,
    "llama4": _llama4,
    "mllama": _mllama,
    "moonvit": _moonvit,
    "cohere": _cohere,
    "lfm": _lfm,
    "internvl": _internvl,
    "minimax": _minimax,
    "muse": _muse,
    "step": _step,
    "conformer": _conformer,
    "patches": _patches_alone,
}
