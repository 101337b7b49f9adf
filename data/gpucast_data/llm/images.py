"""What a multimodal model makes of an image: its tokens, and the patches that its encoder reads.

The rules are those of the processors in ``transformers``, with the limits that the makers' checkpoints set.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpucast_data.llm.architecture import Architecture, EncoderPass
from gpucast_data.llm.configs.config import Config
from gpucast_data.llm.configs.reading import read_config
from gpucast_data.llm.configs.towers import area, feed_forward_width, tower_of
from gpucast_data.schema.errors import InputError

# Timed on one core of a shared AMD EPYC: Pillow decoding a JPEG and resizing it.
HOST_MS_A_MEGAPIXEL = 17
# Configs that state no heads have these, and the count barely changes the time.
_USUAL_HEADS = 16


class Image(NamedTuple):
    """One image's ``tokens`` in the prompt. The encoder reads its ``tiles`` apart, each of ``patches``."""

    tokens: int
    patches: int
    tiles: int = 1


def _side(config: Config, fact: str, default: int | None = None) -> int:
    """A fact that is a square's side, or a height and a width."""
    return (
        config.size(fact, default) if config.value(fact) is None else max(math.isqrt(area(config, fact)), 1)
    )


def _merge(tower: Config, outer: Config) -> int:
    """The patches along a token's side."""
    return _side(tower if "merge" in tower.known else outer, "merge", 1)


def _fixed(tower: Config, outer: Config, width: int, height: int) -> Image:
    patches = (_side(tower, "image") // _side(tower, "patch")) ** 2
    return Image(outer.size("item_tokens", patches), patches)


def _native(least: int, most: int, tower: Config, outer: Config, width: int, height: int) -> Image:
    """Sides are rounded to whole tokens, and scaled if there are not from ``least`` to ``most`` pixels."""
    merge = _merge(tower, outer)
    side = _side(tower, "patch") * merge
    counts = [round(length / side) for length in (width, height)]
    if (pixels := math.prod(counts) * side**2) > most:
        shrink = math.sqrt(width * height / most)
        counts = [max(math.floor(length / shrink / side), 1) for length in (width, height)]
    elif pixels < least:
        counts = [
            math.ceil(length * math.sqrt(least / (width * height)) / side) for length in (width, height)
        ]
    return Image(math.prod(counts), math.prod(counts) * merge**2)


def _gemma4(tower: Config, outer: Config, width: int, height: int) -> Image:
    """Every image is scaled to just under 280 tokens, each of 3 by 3 patches."""
    side = 3 * _side(tower, "patch")
    scale = math.sqrt(280 * side**2 / (width * height))
    tokens = min(math.prod(max(math.floor(scale * length / side), 1) for length in (width, height)), 280)
    return Image(tokens, 9 * tokens)


def _pixtral(tower: Config, outer: Config, width: int, height: int) -> Image:
    """A further token ends each row."""
    merge, shrink = _merge(tower, outer), max(max(width, height) / _side(tower, "image", 1540), 1)
    side = _side(tower, "patch") * merge
    columns, rows = (math.ceil(max(math.floor(length / shrink), 1) / side) for length in (width, height))
    return Image((columns + 1) * rows, columns * rows * merge**2)


def _kimi(tower: Config, outer: Config, width: int, height: int) -> Image:
    """At most 16,384 patches, and 512 along a side."""
    patch, merge = _side(tower, "patch"), _merge(tower, outer)
    patches = max(width // patch, 1) * max(height // patch, 1)
    scale = min(1, math.sqrt(16384 / patches), 512 * patch / max(width, height))
    tokens = math.prod(math.ceil(max(int(length * scale), 1) / (patch * merge)) for length in (width, height))
    return Image(tokens, tokens * merge**2)


def _grids(most: int) -> list[tuple[int, int]]:
    """Columns and rows of tiles, the fewest first."""
    return sorted(((x, y) for x in range(1, most + 1) for y in range(1, most // x + 1)), key=math.prod)


def _tiled(tower: Config, grid: tuple[int, int], separators: int = 0) -> Image:
    """Several tiles are followed by the whole image as one more. A token stands for 2 by 2 patches."""
    patches, tiles = (_side(tower, "image") // _side(tower, "patch")) ** 2, math.prod(grid)
    if tiles == 1:
        return Image(patches // 4, patches)
    return Image((tiles + 1) * (patches // 4) + separators * tiles, patches, tiles + 1)


def _llama4(tower: Config, outer: Config, width: int, height: int) -> Image:
    """The grid that enlarges the image least, or else shrinks it least."""
    side = _side(tower, "image")
    scales = {(x, y): min(x * side / width, y * side / height) for x, y in _grids(16)}
    best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
    return _tiled(tower, next(grid for grid, scale in scales.items() if scale == best), separators=1)


def _internvl(tower: Config, outer: Config, width: int, height: int) -> Image:
    """The grid nearest in shape. Of equals, the largest that the image would half fill."""
    errors = {(x, y): abs(width / height - x / y) for x, y in _grids(12)}
    first, *others = (grid for grid, error in errors.items() if error == min(errors.values()))
    filled = [grid for grid in others if 2 * width * height > math.prod(grid) * _side(tower, "image") ** 2]
    return _tiled(tower, [first, *filled][-1])


_Rule = Callable[[Config, Config, int, int], Image]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("gemma3", "paligemma", "llava"), _fixed),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), partial(_native, 56**2, 3584**2)),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), partial(_native, 256**2, 4096**2)
    ),
    "gemma4": _gemma4,
    "mistral3": _pixtral,
    "kimi_k25": _kimi,
    "llama4": _llama4,
    "internvl": _internvl,
}
# Qwen2.5-VL attends across the image in one layer of eight, and within 8 by 8 patches in the rest.
_WINDOWED = {"qwen2_5_vl": (1 / 8, 64)}


def encoded_image(
    model: Architecture, outer: Config, width: int, height: int, tokens: int | None
) -> tuple[int, EncoderPass]:
    """An image's tokens, which the user may know better, and the encoder's work for it."""
    tower = tower_of(outer, "vision") if model.tower_parameters else None
    if tower is None or "layers" not in tower.known or model.model_type == "mllama":
        message = f"{model.name} has no vision encoder that gpucast can time. Leave images out."
        raise InputError("images", message, "unsupported")
    # Pixtral's own checkpoints are of the family llava.
    if rule := _pixtral if tower.word("type") == "pixtral" else _RULES.get(model.model_type):
        image = _as_tokens(rule(tower, outer, width, height), tokens)
    elif tokens:
        image = Image(tokens, tokens * _merge(tower, outer) ** 2)
    else:
        message = f"gpucast does not know how {model.model_type} cuts up an image. Give image_tokens."
        raise InputError("image_tokens", message, "missing_field")
    hidden = tower.size("hidden")
    facts = {
        "type": "bert",
        "vocab": 1,
        "positions": 1,
        "layers": tower.size("layers"),
        "hidden": hidden,
        "heads": _USUAL_HEADS if hidden % _USUAL_HEADS == 0 else 1,
        # A gate is half as much work again.
        "ffn": feed_forward_width(tower) * (2 + tower.flag("gated")) // 2,
    }
    whole_share, window = _WINDOWED.get(model.model_type, (1, image.patches))
    spans = ((image.patches, whole_share), (min(window, image.patches), 1 - whole_share))
    return image.tokens, EncoderPass(read_config({}, facts), image.tiles * image.patches, spans)


def _as_tokens(image: Image, tokens: int | None) -> Image:
    """With other limits on its size, an image has more or fewer tiles, or else patches."""
    if not tokens:
        return image
    if image.tiles > 1:
        return Image(tokens, image.patches, max(round(image.tiles * tokens / image.tokens), 1))
    return Image(tokens, math.ceil(image.patches * tokens / image.tokens))
