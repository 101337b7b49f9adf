"""Number formats: how many bytes they take and which arithmetic units they run on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    """A format of weights, with the activations that go with it.

    ``weight_bytes`` and ``input_bytes`` include block scales. ``compute`` lists the peak rates that can
    run it, best first. ``like`` is the format to borrow from when this one has no measurements. ``block`` is
    the (n, k) of the weights that usually share a scale.
    """

    name: str
    weight_bytes: float
    input_bytes: float
    output_bytes: float
    compute: tuple[str, ...]
    like: str
    block: tuple[int, int] = (1, 1)


_SIXTEEN_BIT = ("bf16", "fp16")

DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp32", 4, 4, 4, ("fp32",), like="bf16"),
        Dtype("tf32", 4, 4, 4, ("tf32",), like="bf16"),
        Dtype("bf16", 2, 2, 2, ("bf16",), like="tf32"),
        Dtype("fp16", 2, 2, 2, ("fp16",), like="bf16"),
        Dtype("fp8", 1, 1, 2, ("fp8",), like="bf16"),
        Dtype("fp8_block", 1 + 4 / 128**2, 1 + 4 / 128, 2, ("fp8",), like="fp8", block=(128, 128)),
        Dtype("mxfp8", 1 + 1 / 32, 1 + 1 / 32, 2, ("fp8",), like="fp8_block", block=(1, 32)),
        Dtype("int8", 1, 1, 2, ("int8",), like="fp8"),
        Dtype("nvfp4", 0.5 + 1 / 16, 0.5 + 1 / 16, 2, ("fp4",), like="fp8", block=(1, 16)),
        # Weight-only formats are unpacked to 16 bits before the multiply.
        Dtype("int8_wo", 1, 2, 2, _SIXTEEN_BIT, like="int4"),
        Dtype("int4", 0.5 + 2 / 128, 2, 2, _SIXTEEN_BIT, like="bf16", block=(1, 128)),
        Dtype("mxfp4", 0.5 + 1 / 32, 2, 2, _SIXTEEN_BIT, like="int4", block=(1, 32)),
        Dtype("mxfp4_fp8", 0.5 + 1 / 32, 1 + 1 / 32, 2, ("fp8",), like="mxfp4", block=(1, 32)),
        Dtype("int4_fp8", 0.5 + 2 / 128, 1, 2, ("fp8",), like="int4", block=(1, 128)),
        Dtype("mxfp4_fp4", 0.5 + 1 / 32, 0.5 + 1 / 32, 2, ("fp4",), like="nvfp4", block=(1, 32)),
    )
}

DTYPE_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float8": "fp8",
    "fp8_e4m3": "fp8",
    "float8_e4m3fn": "fp8",
    "w8a8": "int8",
    "w8a16": "int8_wo",
    "w4a16": "int4",
    "int4_wo": "int4",
}
