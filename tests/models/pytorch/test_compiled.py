"""Steps under torch.compile: what fuses, what does not, and what is stored."""

import json

import pytest
import torch
from torch import nn

import gpucast
from gpucast.cli import main
from gpucast_data.schema.errors import InputError

SIDE = 8192
WHOLE = 4 * SIDE**2


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def cost(function, **more):
    x = torch.empty(SIDE, SIDE, device="meta")
    return gpucast.predict_module(Calls(function), x, **{"gpu": "h100-sxm", "compile": True} | more)


def in_place(x):
    y = x * 2
    y[:, : SIDE // 2].add_(1)
    return y


@pytest.mark.parametrize(
    ("function", "kernels", "passes"),
    [
        (lambda x: (x.tanh() * 2 + x).relu(), 1, 2),
        (lambda x: (x * 2).softmax(-1).sqrt(), 1, 2),
        (lambda x: (x - 1).square().sum(-1), 1, 1),
        (lambda x: [x.cos(), x.sin()][1], 1, 2),
        (lambda x: (x.exp() @ x).relu(), 3, 7),
        (in_place, 2, 3),
    ],
)
def test_a_chain_reads_and_writes_once_and_a_product_stays_apart(function, kernels, passes):
    answer = cost(function)
    assert answer["kernels"] == kernels
    assert sum(op["bytes"] for op in answer["ops"]) == pytest.approx(passes * WHOLE, rel=0.01)


def test_fusion_pays_where_memory_bounds_and_not_in_a_product():
    def speedup(function):
        return cost(function, compile=False)["runtime_ms"]["value"] / cost(function)["runtime_ms"]["value"]

    assert speedup(lambda x: (x.tanh() * 2 + x).relu()) > 2.5
    assert speedup(lambda x: x @ x) == pytest.approx(1, abs=0.02)


def test_a_compiled_training_step_keeps_every_product_and_says_that_none_was_timed():
    with torch.device("meta"):
        layer, tokens = nn.TransformerEncoderLayer(512, 8, batch_first=True), torch.empty(64, 512, 512)
    eager, compiled = (
        gpucast.predict_module(layer, tokens, gpu="l40s", training=True, autocast="bf16", compile=it)
        for it in (False, True)
    )
    assert compiled["flops"] == eager["flops"] and compiled["kernels"] < eager["kernels"]
    assert 0.5 < compiled["device_ms"] / eager["device_ms"] < 1
    assert "not_measured" in [notice["code"] for notice in compiled["notices"]]


def test_a_saved_trace_keeps_its_mode(tmp_path, capsys):
    fused, eager = tmp_path / "fused.json", tmp_path / "eager.json"
    answer = cost(lambda x: x.exp().relu(), save_trace=fused)
    with pytest.raises(SystemExit):
        main(["predict", "torch", str(fused), "--gpu", "h100-sxm", "--compile", "--json"])
    assert json.loads(capsys.readouterr().out) == answer
    cost(torch.exp, compile=False, save_trace=eager)
    with pytest.raises(InputError, match="Trace the model again"):
        gpucast.predict_module(eager, gpu="l4", compile=True)


@pytest.mark.parametrize("damage", [{"ops": [1]}, {"elements": -1}, {"instructions": "nan"}])
def test_a_damaged_fused_op_is_refused(tmp_path, damage):
    cost(torch.exp, save_trace=(path := tmp_path / "trace.json"))
    trace = json.loads(path.read_text())
    trace["ops"][0]["attributes"] |= damage
    path.write_text(json.dumps(trace))
    with pytest.raises(InputError, match="damaged"):
        gpucast.predict_module(path, gpu="l4")
