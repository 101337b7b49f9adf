"""What tile sweeps taught a bundle: corrections to ``cost.py`` for each GPU and dtype that was swept.

Three small forests correct runtime and power, and learn how much a long loop slows at the power limit. Energy
is their product.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.kernels.base import Value
from gpucast_data.kernels.gemm import Gemm
from gpucast_data.kernels.triton_tiles import Tile
from gpucast_models.bundle.forest import Forest
from gpucast_models.bundle.parts import PartSpec
from gpucast_models.bundle.storage import Bundle, Part
from gpucast_models.kernels.machine_code.trees import forest_values
from gpucast_models.physics.runtime import hardware_of, roofs_ms, speed_of_light
from gpucast_models.tiles.cost import TileCosts

PART = PartSpec("tiles")
Reading = Literal["runtime_ms", "power_w", "energy_j"]
READINGS: tuple[Reading, ...] = get_args(Reading)
SIZES = ("batch", "m", "n", "k")
_SAME_CODE = {"bf16": "fp16", "fp16": "bf16"}

SweepScores = dict[str, int | dict[str, float]]
"""``rows``, ``sites``, and for each reading its held-out ``mean_error`` and regrets."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The model of one dtype on one GPU.

    Each of ``offsets`` adds to the forest of its name. ``runtime`` and ``power`` are logarithms of measured
    over ``TileCosts``. ``stretch`` is that of energy over their product: a long loop can meet the power limit
    and run slower than the timed calls did. A sweep without power readings has ``runtime`` alone.
    """

    gpu: str
    gpu_spec: str | None
    architecture: str
    dtype: str
    rows: int
    tiles: list[list[int]]
    ranges: Mapping[str, list[int]]
    offsets: Mapping[str, float]
    intervals: Mapping[str, list[float]]
    forests: Mapping[str, Forest]

    def is_of(self, gpu: Gpu) -> bool:
        return (self.gpu, self.gpu_spec) == (gpu.name, gpu.sheet_text)

    def has(self, tile: Tile) -> bool:
        return list(astuple(tile)) in self.tiles

    def outside(self, gemm: Gemm) -> dict[str, float]:
        """How many doublings each size lies outside what was swept, for those that do."""
        sizes = {name: getattr(gemm, name) for name in self.ranges}
        beyond = {
            name: max(low / sizes[name], sizes[name] / high) for name, (low, high) in self.ranges.items()
        }
        return {name: float(np.log2(ratio)) for name, ratio in beyond.items() if ratio > 1}

    def predict(self, gpu: Gpu, dtype: str, gemm: Gemm, costs: TileCosts) -> dict[str, Value]:
        """``runtime_ms`` and, if power was read, ``power_w`` and ``energy_j``."""
        samples, names = feature_matrix(costs), list(costs.features)
        factors = {
            target: np.exp(offset + forest_values(self.forests[target], samples, names))
            for target, offset in self.offsets.items()
        }
        hardware = hardware_of(gpu, Gemm, DTYPES[dtype])
        least_ms, _ = speed_of_light(roofs_ms(gemm, gemm.work(DTYPES[dtype]), hardware))
        runtime_ms = np.maximum(costs.runtime_ms * factors["runtime"], least_ms)
        if "power" not in factors:
            return {"runtime_ms": runtime_ms}
        power_w = np.clip(costs.power_w * factors["power"], gpu.idle_w, gpu.limit_w)
        energy_j = power_w * runtime_ms / 1e3 * factors["stretch"]
        return {"runtime_ms": runtime_ms, "power_w": power_w, "energy_j": energy_j}


def feature_matrix(costs: TileCosts) -> NDArray[np.float32]:
    return np.column_stack(np.broadcast_arrays(*costs.features.values())).astype(np.float32)


def stored_sweeps(bundle: Bundle) -> dict[str, Sweep]:
    if (part := PART.find(bundle)) is None:
        return {}
    return {
        name: Sweep(
            **entry, forests={target: part.forests[f"{name}/{target}"] for target in entry["offsets"]}
        )
        for name, entry in part.data["sweeps"].items()
    }


def part_of(sweeps: Mapping[str, Sweep], scores: Mapping[str, SweepScores]) -> Part:
    entries = {name: dict(vars(sweep)) for name, sweep in sweeps.items()}
    forests = {
        f"{name}/{target}": forest
        for name, entry in entries.items()
        for target, forest in entry.pop("forests").items()
    }
    return PART.make({"sweeps": entries}, forests, scores)


def nearest_sweep(bundle: Bundle, gpu: Gpu, dtype: str) -> Sweep | None:
    """This GPU's own sweep, else the largest on its architecture. Others compile to different code."""
    usable = [
        sweep
        for sweep in stored_sweeps(bundle).values()
        if sweep.architecture == gpu.architecture and sweep.dtype in (dtype, _SAME_CODE.get(dtype))
    ]
    return max(usable, key=lambda sweep: (sweep.is_of(gpu), sweep.dtype == dtype, sweep.rows), default=None)
