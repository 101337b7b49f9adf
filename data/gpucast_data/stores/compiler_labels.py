"""Compiler labels, stored as JSON Lines: one program to a line, with its text and its kernels.

The shipped labels are ``labels.jsonl.xz``, beside this file. After changing them, raise ``REVISION`` in
``compiler_stats/fit.py`` and train. A program that is refused, or takes over 8 s of CPU time, has an
``error``.
"""

import hashlib
import json
import lzma
from dataclasses import asdict, dataclass
from pathlib import Path

from gpucast_data.schema.errors import InputError
from gpucast_data.schema.versions import check_version

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("labels.jsonl.xz")
LABEL_FILES = "compiled-labels*.jsonl"
"""The files in a folder of data that training reads."""
_START = b'{"format":'
TARGETS = {"iree": ("sm_80", "sm_89"), "triton": ("sm_80", "sm_90")}


@dataclass(frozen=True, kw_only=True)
class CompiledKernel:
    name: str
    threads: int
    """In one block."""
    registers: int
    """For each thread."""
    spill_bytes: int
    """Of spill stores, for each thread."""
    shared_bytes: int
    """For each block, static and dynamic together."""
    instructions: int
    """In the machine code, not counting NOPs. A loop's body counts once."""


@dataclass(frozen=True, kw_only=True)
class Label:
    compiler: str
    version: str
    ptxas_version: str
    target: str
    family: str
    seed: int
    num_warps: int | None = None
    num_stages: int | None = None
    digest: str
    text: str
    kernels: tuple[CompiledKernel, ...] = ()
    error: str | None = None
    """Why there are no kernels. A failure is kept, so that a resumed run does not try it again."""

    def to_line(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)}, separators=(",", ":")) + "\n"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_labels(path: Path = SHIPPED) -> list[Label]:
    """The labels in a file, which may be compressed with xz. A last line that was cut short is left out."""
    try:
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    except (OSError, lzma.LZMAError) as error:
        raise InputError(
            "file", f"Cannot read {path}: {getattr(error, 'strerror', error)}.", "unreadable_file"
        ) from error
    *lines, last = content.split(b"\n")
    if not is_cut_short(last):
        lines.append(last)
    return [_label(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line.strip()]


def is_cut_short(line: bytes) -> bool:
    """Whether this is the start of a label, and no more."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(_START) or _START.startswith(line)
    return False


def _label(line: bytes, where: str) -> Label:
    try:
        row = dict(json.loads(line))
        check_version(row.pop("format"), FORMAT_VERSION, where, "file")
        kernels = tuple(CompiledKernel(**kernel) for kernel in row.pop("kernels"))
        return Label(**row, kernels=kernels)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        message = f"{where} is not a label from 'gpucast collect compile'."
        raise InputError("file", message, "unreadable_file") from error
