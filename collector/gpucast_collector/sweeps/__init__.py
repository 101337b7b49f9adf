"""Sweeps: the built-in ones beside this file, users' YAML, JSON and StableHLO files, and an LLM's kernels."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpucast_collector.cases import LAUNCH_OPTIONS, Case
from gpucast_data.fields import Field, refuse_unknown, suggestion
from gpucast_data.io.documents import read_document
from gpucast_data.io.text_files import read_text
from gpucast_data.kernels.options import OPTIONS
from gpucast_data.kernels.triton_tiles import candidate_tiles
from gpucast_data.llm import resolve_model
from gpucast_data.llm.lowering import Layout, Sequences, step_calls
from gpucast_data.llm.parallelism import Parallelism
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.versions import check_version

BUILT_IN = ("quick", "full")
AUDIT = "audit"
VERSION = 1
MAX_CASES = 100_000
_MAX_COMBINATIONS = 10**12

_POWER = Field(name="power", type="boolean", help="Whether to measure power.")
_SAMPLE = Field(name="sample", type="integer", help="How many combinations to take.", maximum=MAX_CASES)

_Choices = Sequence[Mapping[str, object]]
"""What one key of an entry can be: for each choice, the value of each of its fields."""
_PROMPTS = [Sequences(1, tokens, tokens) for tokens in (512, 2048, 8192)]
_DECODES = [Sequences(batch, 1, context) for batch in (1, 8, 32, 128) for context in (1024, 8192)]
# Power takes ten times as long as a timing, so it is measured on the kernels that use most of the energy.
_WITH_POWER = ("gemm", "attention", "mla", "moe")


class SweepPart(NamedTuple):
    """Cases that are measured before the next part's, for at most ``limit_s`` in one run."""

    cases: list[Case]
    name: str | None = None
    limit_s: float | None = None


def load_sweep(name: str) -> list[Case]:
    """The cases of a built-in sweep or a file."""
    if name.lower() in BUILT_IN:
        return _cases(Path(__file__).with_name(f"{name.lower()}.json"))
    path = Path(name)
    if name != "-" and not path.exists():
        hint = suggestion(name, (*BUILT_IN, AUDIT))
        message = f"{shown(name)} is neither a file nor {', '.join(BUILT_IN)} or {AUDIT}.{hint}"
        raise InputError("sweep", message, "unreadable_file")
    if path.suffix.lower() == ".mlir":
        return [Case.of({"op": "mlir", "text": read_text(path)})]
    try:
        return _cases(path)
    except InputError as error:
        raise error.about(name) from error


def _cases(path: Path) -> list[Case]:
    sweep = read_document(path, "sweep")
    if isinstance(sweep, list) or (isinstance(sweep, dict) and "op" in sweep):
        sweep = {"cases": sweep if isinstance(sweep, list) else [sweep]}
    if not isinstance(sweep, dict):
        raise InputError("sweep", f"A sweep is an object with a list of cases, got {shown(sweep)}.")
    check_version(sweep.get("version", VERSION), VERSION, "The sweep", "version")
    refuse_unknown(sweep, ("version", "power", "cases"), "a sweep")
    blocks, power = sweep.get("cases"), _POWER.check(sweep.get("power", True))
    if not isinstance(blocks, list) or not blocks:
        raise InputError("cases", f"cases must be a list with at least one entry, got {shown(blocks)}.")
    cases: list[Case] = []
    for number, block in enumerate(blocks, start=1):
        try:
            cases += _block_cases(block, power, path.parent, MAX_CASES - len(cases))
        except InputError as error:
            raise error.about(f"Entry {number} of cases") from error
    return cases


def _block_cases(block: object, power: bool, folder: Path, room: int) -> Iterator[Case]:
    if not isinstance(block, Mapping):
        raise InputError("cases", f"It must be an object with op and its sizes, got {shown(block)}.")
    axes = [
        _tiles(block) if (key, values) == ("tile", "candidates") else _axis(str(key), values, folder)
        for key, values in block.items()
        if key != "sample"
    ]
    for name, times in Counter(name for axis in axes for name in axis[0]).items():
        if times > 1:
            raise InputError(name[:80], f"{shown(name)} is given twice.")
    total = math.prod(map(len, axes))
    count = min(_SAMPLE.check(block["sample"]), total) if "sample" in block else total
    if count > room or total > _MAX_COMBINATIONS:
        raise InputError(
            "cases",
            f"A sweep holds at most {MAX_CASES:,} cases. Shorten the lists, or add sample.",
            "too_large",
        )
    for parts in itertools.product(*axes) if count == total else _sampled(axes, total, count):
        query = {name: value for part in parts for name, value in part.items()}
        options = {name: query.pop(name, None) for name in LAUNCH_OPTIONS}
        wanted = _POWER.check(query.pop("power", power))
        yield Case.of(query, power=wanted, **options)


def _axis(key: str, values: object, folder: Path) -> _Choices:
    """A key's choices. ``n,k`` names fields that vary together: a choice has a value for each, or one."""
    names = [name.strip() for name in key.split(",")]
    choices = values if isinstance(values, list) else [values]
    if not choices:
        raise InputError(key[:80], f"The list for {shown(key)} is empty.")
    if key == "file":
        return [{"text": read_text(folder / str(choice))} for choice in choices]
    axis = []
    for choice in choices:
        row = choice if isinstance(choice, list) else [choice] * len(names)
        if len(row) != len(names):
            raise InputError(
                key[:80], f"Each choice of {shown(key)} needs {len(names)} values: {shown(choice)}."
            )
        axis.append(dict(zip(names, row, strict=True)))
    return axis


def _tiles(block: Mapping[Any, object]) -> _Choices:
    """The tiles, warps and stages that `gpucast tune` ranks. They depend on the entry's one dtype."""
    dtype = OPTIONS["dtype"].check(block.get("dtype", OPTIONS["dtype"].default))
    return [tile.to_json() for tile in candidate_tiles(dtype)]


def _sampled(axes: list[_Choices], total: int, count: int) -> Iterator[_Choices]:
    """The same combinations in every run, so that the sweep resumes."""
    for number in random.Random(0).sample(range(total), count):
        parts = []
        for axis in axes:
            number, place = divmod(number, len(axis))
            parts.append(axis[place])
        yield parts


def model_cases(name: str, tp: int = 1, dtype: str | None = None) -> list[Case]:
    """One GPU's kernels over some prompts and decoding batches. ``dtype`` is by default the model's own."""
    model = resolve_model(name, local=True)
    split = Parallelism(tp=tp)
    split.check(lambda other: other.flaws(model), "an engine")
    layout = Layout(model=model, dtype=OPTIONS["dtype"].check(dtype or model.dtype), split=split)
    cases = [
        Case.of(
            {"op": call.kernel.op, **vars(call.kernel), "dtype": call.dtype},
            power=call.kernel.op in _WITH_POWER,
        )
        for work in (*_PROMPTS, *_DECODES)
        for call in step_calls(layout, [work])
    ]
    return list({case.id: case for case in cases}.values())
