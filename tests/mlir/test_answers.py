import base64
import json
from io import BytesIO

import jsonschema
import pytest
from iree.compiler import ir

import gpucast
from gpucast.cli import main
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.json_schema import schema_of
from gpucast_models.loading import load_predictor
from gpucast_models.workloads.mlir.answer import MlirAnswer
from gpucast_service.app import create_app

VECTOR = "tensor<16777216xf32>"


def function(name, *lines, type=VECTOR):
    head = f"func.func @{name}(%x0: {type}) -> {type} {{"
    return "\n".join([head, *lines, f"return %x{len(lines)} : {type} }}", ""])


def bytecode_of(text):
    with ir.Context():
        ir.Module.parse(text).operation.write_bytecode(content := BytesIO())
    return content.getvalue()


def test_the_samples_have_their_exact_counts(cost, samples):
    for name, expected in json.loads((samples / "expected.json").read_text()).items():
        text = (samples / name).read_text()
        if expected["matmul_flops"] is None:
            with pytest.raises(InputError, match=r"batch \(arg4.0\)"):
                cost(text)
            continue
        answer = cost(text)
        runtime = answer["runtime_ms"]
        assert {key: answer[key] for key in expected} == expected, name
        assert answer["speed_of_light_ms"] <= runtime["low"] * (1 + 1e-9) < runtime["high"], name
        assert answer["speed_of_light_ms"] <= answer["unfused_speed_of_light_ms"]
        assert sum(op["runtime_ms"] for op in answer["ops"]) == pytest.approx(runtime["value"])
        assert not any("unknown" in warning for warning in answer["warnings"]), name
        jsonschema.validate(json.loads(json.dumps(answer)), schema_of(MlirAnswer))
        assert answer.keys() == MlirAnswer.__required_keys__


def test_one_product_costs_what_its_kernel_does(cost, dot):
    kernel = gpucast.predict({"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 2048, "k": 1024})
    answer = cost(dot(4096, 2048, 1024, "bf16"))
    assert answer["runtime_ms"]["value"] == pytest.approx(kernel["runtime_ms"]["value"])
    assert answer["memory_bytes"]["value"] == answer["argument_bytes"] + answer["result_bytes"]
    assert answer["basis"]["runtime"] != "measured_gpu"


def test_f32_products_run_as_tf32_unless_asked_otherwise(cost, dot):
    usual = cost(dot())
    assert usual["dtype"] == "tf32"
    assert any("tf32" in warning for warning in usual["warnings"])
    others = cost(dot(precision="HIGHEST")), cost(dot(), f32_matmul="fp32"), cost(dot(), gpu="t4")
    assert {answer["dtype"] for answer in others} == {"fp32"}


def test_elementwise_ops_fuse(cost):
    answer = cost(function("main", *(f"%x{at + 1} = stablehlo.tanh %x{at} : {VECTOR}" for at in range(5))))
    assert answer["kernels"] == 1
    assert answer["unfused_speed_of_light_ms"] == pytest.approx(5 * answer["speed_of_light_ms"])
    assert answer["memory_bytes"]["value"] == 2 * 2**26


@pytest.mark.parametrize("op", ['"acme.frob"(%x0)', "stablehlo.custom_call @frob(%x0)"])
def test_an_unknown_op_is_named_and_costed_by_its_bytes(cost, op):
    answer = cost(function("main", f"%x1 = {op} : ({VECTOR}) -> {VECTOR}"))
    assert answer["ops"][0]["bytes"] == 2 * 2**26
    assert "frob" in answer["warnings"][0]
    assert answer["basis"]["runtime"] == "extrapolated"


def test_calls_that_double_at_each_level_are_counted_not_expanded(cost):
    text = function("f0", f"%x1 = stablehlo.add %x0, %x0 : {VECTOR}")
    for level in range(50):
        calls = (f"%x{at + 1} = func.call @f{level}(%x{at}) : ({VECTOR}) -> {VECTOR}" for at in range(2))
        text += function(f"f{level + 1}", *calls)
    assert cost(text)["flops"] == 2**50 * 2**24
    assert cost(text, entry="f2")["flops"] == 4 * 2**24


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"text": ""}, "text", "no function"),
        ({"text": None}, "text", "required"),
        ({"text": 5}, "text", "text"),
        ({"text": None, "bytecode": "?a"}, "bytecode", "base64"),
        (
            {"text": function("main", f"%x1 = func.call @main(%x0) : ({VECTOR}) -> {VECTOR}")},
            "text",
            "itself",
        ),
        ({"text": function("main", type="tensor<?x4x?xf32>"), "dims": "arg0.0=3"}, "dims", "size: arg0.2"),
        ({"text": function("main", type=f"tensor<{2**40}x{2**40}xf32>")}, "text", "elements"),
        ({"entry": "mian"}, "entry", "Did you mean 'main'"),
        ({"dims": {"batch": 4}}, "dims", "static"),
        ({"dims": "batch=many"}, "dims", "whole number"),
    ],
)
def test_a_bad_query_names_its_field(cost, dot, fields, field, words):
    with pytest.raises(InputError, match=words) as raised:
        cost(**{"text": dot()} | fields)
    assert raised.value.field == field


@pytest.mark.parametrize("dims", [512, "512", "arg0.0=512", {"arg0.0": 512}])
def test_bound_dimensions_cost_as_static_ones(cost, dot, dims):
    assert cost(dot(m="?"), dims=dims)["ops"] == cost(dot())["ops"]


def test_python_http_and_the_command_agree(cost, dot, tmp_path, capsys):
    def command(*args):
        with pytest.raises(SystemExit) as stopped:
            main(["predict", "mlir", str(path), "--gpu", "h100-sxm", *args])
        assert not stopped.value.code
        return capsys.readouterr().out

    path = tmp_path / "dot.mlirbc"
    path.write_bytes(bytecode_of(dot()))
    query = {"op": "mlir", "gpu": "h100-sxm", "bytecode": base64.b64encode(path.read_bytes()).decode()}
    over_http = create_app(load_predictor(None)).test_client().post("/v1/predict", json=query).json
    assert over_http == json.loads(command("--json")) == cost(dot())
    assert "512x128xf32 by 128x256xf32" in command()


def test_tosa_and_linalg_convolutions_agree(cost):
    x, w, y = "tensor<2x17x17x8xf32>", "tensor<24x3x3x8xf32>", "tensor<2x8x8x24xf32>"
    head = (
        f"func.func @main(%x: {x}, %w: {w}, %y: {y}, %b: tensor<24xf32>, %z: tensor<1xf32>) -> {y} {{ %r = "
    )
    tosa = f"""tosa.conv2d %x, %w, %b, %z, %z {{acc_type = f32, dilation = array<i64: 1, 1>,
        pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>}}
        : ({x}, {w}, tensor<24xf32>, tensor<1xf32>, tensor<1xf32>) -> {y}"""
    linalg = f"""linalg.conv_2d_nhwc_fhwc {{strides = dense<2> : vector<2xi64>}}
        ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}"""
    first, second = (cost(f"{head}{op}\nreturn %r : {y} }}") for op in (tosa, linalg))
    assert first["matmul_flops"] == second["matmul_flops"] == 2 * 2 * 8 * 8 * 24 * 3 * 3 * 8
    assert first["runtime_ms"]["value"] == second["runtime_ms"]["value"]


def test_the_torch_dialect_is_lowered_first(cost):
    a, b, c = (f"!torch.vtensor<[{sizes}],f32>" for sizes in ("?,32", "32,16", "?,16"))
    text = f"func.func @main(%a: {a}, %b: {b}) -> {c} {{ %c = torch.aten.mm %a, %b : {a}, {b} -> {c}\n"
    answer = cost(text + f"return %c : {c} }}", dims=8)
    assert (answer["matmul_flops"], answer["result_bytes"]) == (2 * 8 * 32 * 16, 8 * 16 * 4)


def test_bytecode_that_is_not_base64_is_named():
    with pytest.raises(gpucast.InputError, match="base64") as refusal:
        gpucast.predict({"op": "mlir", "gpu": "l4", "bytecode": "!!"})
    assert refusal.value.field == "bytecode"


def test_a_convolution_pads_its_image_itself_and_takes_tf32(cost):
    image, padded, taps = (f"tensor<{it}xf32>" for it in ("64x64x56x56", "64x64x58x58", "64x64x3x3"))
    text = f"""func.func @main(%x: {image}, %w: {taps}) -> {image} {{
  %zero = arith.constant 0.0 : f32
  %p = tensor.pad %x low[0, 0, 1, 1] high[0, 0, 1, 1] {{
    ^bb0(%a: index, %b: index, %c: index, %d: index): tensor.yield %zero : f32 }} : {image} to {padded}
  %e = tensor.empty() : {image}
  %y = linalg.conv_2d_nchw_fchw ins(%p, %w : {padded}, {taps}) outs(%e : {image}) -> {image}
  return %y : {image} }}"""
    answer = cost(text)
    assert (answer["kernels"], answer["dtype"]) == (1, "tf32")
    assert cost(text, f32_matmul="fp32")["dtype"] == "fp32"


def test_the_hosts_launches_count_only_when_asked_and_only_in_a_short_graph(cost, dot):
    def both(side):
        return (cost(dot(side, side, side, "bf16"), host_launches=it) for it in (False, True))

    alone, launched = both(64)
    assert launched["runtime_ms"]["value"] > 3 * alone["runtime_ms"]["value"]
    assert launched["runtime_ms"]["value"] <= alone["runtime_ms"]["high"]
    assert launched["bound"] == "launch" and launched["power_w"]["value"] < alone["power_w"]["value"]
    assert "launch_bound" in [notice["code"] for notice in alone["notices"]]
    alone, launched = both(32768)
    assert launched["runtime_ms"]["value"] == pytest.approx(alone["runtime_ms"]["value"], rel=0.01)
