"""The audit: what no public table has measured, in parts that each fit a short loan of a GPU.

A part's cases are in the files beside this one that bear its name. research/audit_programs.py writes those
that hold StableHLO.
"""

from collections.abc import Sequence
from pathlib import Path

from gpucast_collector.cases import Case
from gpucast_collector.sweeps import SweepPart, load_sweep
from gpucast_data.fields import suggestion
from gpucast_data.schema.errors import InputError, shown

LIMITS_S = {"power": 390, "graphs": 240, "attention": 270, "operators": 270, "tiles": 270}
"""The most valuable part first. They leave one of 25 minutes for finding the GPU."""


def audit_parts(names: Sequence[str] = ()) -> list[SweepPart]:
    """Those that are named, or else all, in their own order."""
    wanted = {name.strip().lower() for listed in names for name in listed.split(",")} or LIMITS_S.keys()
    for name in sorted(wanted - LIMITS_S.keys()):
        hint = suggestion(name, LIMITS_S)
        raise InputError("part", f"part must be one of {', '.join(LIMITS_S)}, got {shown(name)}.{hint}")
    return [SweepPart(_cases(name), name, limit_s) for name, limit_s in LIMITS_S.items() if name in wanted]


def _cases(part: str) -> list[Case]:
    return [
        case for path in sorted(Path(__file__).parent.glob(f"{part}.*")) for case in load_sweep(str(path))
    ]
