"""Images in LLM queries: their tokens against transformers' processors, and what they cost."""

import ast
import math
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import gpucast
from gpucast_data.llm import resolve_model
from gpucast_data.llm.images import encoded_image
from gpucast_data.llm.resolving import outer_config

QUERY = {"op": "llm_inference", "model": "Qwen/Qwen3-VL-8B-Instruct", "gpu": "h100-sxm", "output_tokens": 50}
SIZES = [(1024, 1024), (640, 480), (1920, 1080), (90, 70), (6000, 4000), (336, 336), (3000, 200)]
SIZES += np.random.default_rng(0).integers(60, 5000, (40, 2)).tolist()


def ours(model, width, height):
    return encoded_image(
        resolve_model(model, local=False), outer_config(model, local=False), width, height, None
    )


@cache
def processing(name):
    """The functions of a processor's module. Those that have no Pillow form import torchvision first."""
    import torch
    import transformers

    folder = Path(transformers.__file__).parent / "models" / name
    if (folder / f"image_processing_pil_{name}.py").exists():
        return vars(import_module(f"transformers.models.{name}.image_processing_pil_{name}"))
    tree = ast.parse((folder / f"image_processing_{name}.py").read_text())
    tree.body = [ast.parse("from __future__ import annotations").body[0]] + [
        node for node in tree.body if isinstance(node, ast.FunctionDef)
    ]
    names = {
        "math": math,
        "torch": torch,
        **vars(import_module("functools")),
        **vars(import_module("collections")),
    }
    exec(compile(tree, name, "exec"), names)
    return names


def qwen(side, least, most, width, height):
    return math.prod(processing("qwen2_vl")["smart_resize"](height, width, side, least, most)) // side**2


def gemma4(width, height):
    return (
        math.prod(processing("gemma4")["get_aspect_ratio_preserving_size"](height, width, 16, 2520, 3))
        // 48**2
    )


def mistral(width, height):
    image = np.broadcast_to(0, (3, height, width))
    rows, columns = processing("pixtral")["get_resize_output_image_size"](image, 1540, 28, "channels_first")
    return rows // 28 * (columns // 28 + 1)


def kimi(width, height):
    return math.prod(processing("kimi_k25")["navit_resize"](height, width, 14, 2, 16384, 512)[1]) // 28**2


def internvl(width, height):
    tiles = math.prod(processing("got_ocr2")["get_optimal_tiled_canvas"]((height, width), (448, 448), 1, 12))
    return 256 * (tiles + (tiles > 1))


def llama4(width, height):
    import torch
    from transformers.image_utils import SizeDict
    from transformers.models.llama4.processing_llama4 import Llama4Processor

    names = processing("llama4")
    canvases = torch.tensor(names["find_supported_resolutions"](16, SizeDict(height=336, width=336)))
    grid = (names["get_best_fit"]((height, width), canvases) // 336).tolist()
    text = Llama4Processor._prompt_split_image(None, grid, 144)
    return text.count("<|patch|>") + text.count("separator")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "theirs"),
    [
        ("Qwen/Qwen3-VL-8B-Instruct", lambda *size: qwen(32, 65_536, 16_777_216, *size)),
        ({"model_type": "qwen2_5_vl"}, lambda *size: qwen(28, 3136, 12_845_056, *size)),
        ("google/gemma-4-26B-A4B", gemma4),
        ({"model_type": "mistral3", "vision_config": {"patch_size": 14, "image_size": 1540}}, mistral),
        ("moonshotai/Kimi-K2.5", kimi),
        (
            {"model_type": "internvl", "vision_config": {"image_size": [448, 448], "patch_size": [14, 14]}},
            internvl,
        ),
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", llama4),
    ],
    ids=["qwen3", "qwen2.5", "gemma4", "mistral3", "kimi", "internvl", "llama4"],
)
def test_tokens_are_those_of_the_processors(model, theirs):
    if isinstance(model, dict):
        text = {
            "hidden_size": 512,
            "num_hidden_layers": 2,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
        }
        text |= {"model_type": "qwen2", "intermediate_size": 1024, "vocab_size": 1000}
        model = model | {"text_config": text}
    assert [ours(model, *size)[0] for size in SIZES] == [theirs(*size) for size in SIZES]


@pytest.mark.parametrize(
    "name", ["google/gemma-3-27b-it", "google/gemma-4-26B-A4B", "Qwen/Qwen3.5-27B", "moonshotai/Kimi-K2.5"]
)
def test_a_built_in_encoder_has_most_of_its_towers_parameters(name):
    encoder = ours(name, 1024, 1024)[1].model
    in_layers = encoder.parameters - encoder.vocab * encoder.hidden
    assert 0.85 < in_layers / resolve_model(name, local=False).tower_parameters <= 1


def test_images_cost_their_tokens_their_encoder_and_the_hosts_time():
    answer = gpucast.predict(QUERY | {"input_tokens": 100, "images": 2})
    text = gpucast.predict(QUERY | {"input_tokens": 100 + 2 * 1024})
    images = answer["images"]
    assert (images["tokens"], text["images"]) == (2 * 1024, None)
    assert answer["max_concurrency"] == text["max_concurrency"]
    assert answer["tpot_ms"]["value"] == pytest.approx(text["tpot_ms"]["value"])
    added_ms = answer["ttft_ms"]["value"] - text["ttft_ms"]["value"]
    assert added_ms == pytest.approx(images["encoder_ms"] + images["host_ms"], rel=0.25)
    # 27 layers of 1,152 by 4,304 on 4,096 patches, twice, at 30% to 80% of the data sheet's rate.
    flops = 2 * 27 * 4096 * (2 * 1152 * (4 * 1152 + 2 * 4304) + 4 * 4096 * 1152)
    assert 0.3 < flops / 989e9 / images["encoder_ms"] < 0.8
    assert answer["basis"]["runtime"] == "extrapolated"
    assert "text_only" not in str(answer["notices"])


@pytest.mark.parametrize(
    "load", [{"concurrency": 32}, {"rate_rps": 4}, {"rate_rps": 4, "prefill": {"tp": 2}}]
)
def test_the_encoder_slows_every_kind_of_load(load):
    small = {"images": 1, "image_width": 64, "image_height": 64, "image_tokens": 2000}
    seeing, text = (
        gpucast.predict(QUERY | load | it) for it in (small | {"input_tokens": 1}, {"input_tokens": 2001})
    )
    assert seeing["runtime_ms"]["value"] > text["runtime_ms"]["value"] + seeing["images"]["encoder_ms"] / 2


def test_a_comparison_sizes_for_the_images(cli):
    def gpus(*more):
        (entries,) = cli(
            "compare", QUERY["model"], "--gpu", "l40s", "--concurrency", 64, *more, "--json"
        ).json_lines
        return entries[0]["answer"]["gpus"]

    assert gpus("--images", 8) > gpus()


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"model": "Qwen/Qwen3-8B", "images": 1}, "images"),
        ({"image_width": 500}, "images"),
        ({"model": "stepfun-ai/Step-3.7-Flash", "images": 1}, "image_tokens"),
        ({"images": 1000, "image_tokens": 2**18}, "images"),
    ],
)
def test_what_cannot_be_counted_is_refused(changes, field):
    with pytest.raises(gpucast.InputError) as caught:
        gpucast.predict(QUERY | {"input_tokens": 10} | changes)
    assert caught.value.field == field
