"""How far a kernel's time in another lab lies from our answer. No runtime interval is narrower than that."""

from gpucast_models.bundle.family import Series
from gpucast_models.bundle.parts import PartSpec
from gpucast_models.bundle.storage import Bundle
from gpucast_models.stats.intervals import Interval

PART = PartSpec("labs")
OTHER_OPS = "other"
"""Stands for the ops that only one lab measured."""

_NONE = Interval(0, 0)


def between_labs(bundle: Bundle, op: str, series: Series) -> tuple[Interval, Interval]:
    """For short kernels, and for long ones. A series that users trained since is their own lab's."""
    part = PART.find(bundle)
    if not part or series.forest_name not in part.data["series"]:
        return _NONE, _NONE
    short, long = part.data["intervals"].get(op) or part.data["intervals"][OTHER_OPS]
    return Interval(*short), Interval(*long)
