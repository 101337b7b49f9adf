"""The fields of an MLIR query."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpucast_data.fields import MAX_TOTAL, Field, declare, size
from gpucast_data.io.cells import AmbiguousNumberError, typed_number
from gpucast_data.kernels.options import option
from gpucast_data.schema.errors import InputError, shown

EVERY_DIM = "*"
_AXES = 3
_SIZE = Field(name="dims", type="integer", help="A size.", minimum=0, maximum=MAX_TOTAL)


def _text(value: object) -> str | bytes:
    """In Python it may also be bytes, of text or bytecode."""
    if isinstance(value, str | bytes):
        return value
    raise InputError("text", f"text must be the program's text, got {shown(value)}.")


def _bytecode(value: object) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    try:
        return base64.b64decode("".join(value.split()), validate=True)  # type: ignore[attr-defined]
    except (AttributeError, ValueError):
        raise InputError("bytecode", f"bytecode must be in base64, got {shown(value)}.") from None


def _dims(value: object) -> dict[str, int]:
    if isinstance(value, str):
        pairs = [item.rpartition("=") for item in value.replace(";", ",").split(",") if item.strip()]
        names = [name.strip() or EVERY_DIM for name, _, _ in pairs]
        if len(set(names)) < len(names):
            raise InputError(
                "dims", f"dims must name each size once, like batch=8,seq=1024, got {shown(value)}."
            )
        try:
            value = {
                name: typed_number(pair[2].strip(), is_integer=True)
                for name, pair in zip(names, pairs, strict=True)
            }
        except AmbiguousNumberError as error:
            raise InputError("dims", f"dims: {error}") from error
    sizes = value if isinstance(value, Mapping) else {EVERY_DIM: value}
    return {str(name).removeprefix("%"): _SIZE.check(size) for name, size in sizes.items()}


def _launch_sizes(name: str, help: str) -> Any:
    each = Field(name=name, type="integer", help=help, maximum=2**31 - 1)

    def parse(value: object) -> tuple[int, ...]:
        if isinstance(value, str):
            # A word such as 024 comes from a comma between thousands.
            words = re.findall(r"[^\s,xX()\[\]]+", value)
            value = [int(word) if re.fullmatch("0|[1-9][0-9]{0,18}", word) else word for word in words]
        sizes = [each.check(own) for own in (value if isinstance(value, list | tuple) else [value])]
        if not 1 <= len(sizes) <= _AXES:
            raise InputError(
                name, f"{name} must be one to three sizes, like 1024 or 32x16, got {shown(value)}."
            )
        return (*sizes, 1, 1)[:_AXES]

    schema = {
        "type": ["array", "integer", "string"],
        "items": {"type": "integer", "minimum": 1},
        "maxItems": _AXES,
    }
    return declare("object", help, None, parse=parse, schema=schema)


@dataclass(frozen=True, kw_only=True)
class Mlir:
    """An MLIR program: StableHLO, linalg, TOSA, torch, ONNX, loop nests, or a GPU or Triton kernel."""

    text: str | bytes | None = declare("string", "The program. Give this or bytecode.", None, parse=_text)
    bytecode: bytes | None = declare(
        "string", "The program as MLIR bytecode, in base64.", None, parse=_bytecode
    )
    entry: str | None = declare("string", "The function to cost. By default main.", None, maximum=1000)
    dims: Mapping[str, int] | None = declare(
        "object",
        "Sizes of dynamic dimensions and integer arguments, like batch=8,arg1.0=512, or one number for all.",
        None,
        parse=_dims,
        schema={
            "type": ["object", "integer", "string"],
            "additionalProperties": {"type": "integer", "minimum": 0},
        },
    )
    grid: tuple[int, ...] | None = _launch_sizes(
        "grid", "The programs of a Triton kernel, or the blocks of a lone gpu.func, like 1024 or 32x16."
    )
    block: tuple[int, ...] | None = _launch_sizes("block", "The threads in a block of a lone gpu.func.")
    trip_count: int | None = size("Trips of each loop whose count depends on data.", None, maximum=MAX_TOTAL)
    f32_matmul: str | None = declare(
        "string",
        "What f32 products run as. By default tf32 in convolutions and StableHLO, else fp32.",
        None,
        choices=("tf32", "fp32"),
    )
    fuse_attention: bool = declare(
        "boolean", "Cost a product, softmax and product as flash attention, which XLA does not.", False
    )
    host_launches: bool = declare(
        "boolean",
        "The host launches the kernels one by one, with no CUDA graph, and waits for the last.",
        False,
    )
    backend: str | None = option("backend")
    power_limit_w: float | None = option("power_limit_w")
    sm_clock_mhz: float | None = option("sm_clock_mhz")

    def __post_init__(self) -> None:
        if self.text is None and self.bytecode is None:
            raise InputError("text", "text is required for mlir: the program. Or give it as bytecode.")
        if self.text is not None and self.bytecode is not None:
            raise InputError("bytecode", "Give the program as text or as bytecode, not both.")

    @property
    def source(self) -> str | bytes:
        return self.text or self.bytecode or ""
