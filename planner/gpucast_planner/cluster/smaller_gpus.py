"""Work that held a whole GPU, and would have cost less on a MIG slice of it or on a cheaper GPU."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from gpucast_data.gpus import Gpu, catalogue
from gpucast_data.readers.cluster.inventory import known_gpu
from gpucast_planner.cluster.spending import GpuRates, share_of_card

MOST_SLOWDOWN = 1.3
MEMORY_MARGIN = 1.1


def smaller_gpus(rows: pd.DataFrame, others: Collection[str], rates: GpuRates) -> pd.DataFrame:
    """The joined samples that would fit, with the ``smaller`` GPU, and the ``saved`` share of the cost.

    The busy part of the time is taken to slow with the smaller GPU's arithmetic or bandwidth, whichever falls
    more. Where DCGM says how much of the SMs was active, only what exceeds the smaller GPU slows.
    """
    peaks_mib = rows.groupby("spell").memory_mib.max()
    working = rows[rows.is_allocated & ~rows.is_idle & (rows.singles > 0)]
    load = np.fmax(working.sm_active.fillna(working.utilisation), working.dram_active)
    spells = (
        working.assign(load=load)
        .groupby("spell")
        .agg({"gpu": "first", "utilisation": "mean", "load": "mean"})
    )
    spells = spells.assign(needed_mib=peaks_mib.reindex(spells.index) * MEMORY_MARGIN, cost=1.0, smaller="")
    for name in spells.gpu.unique():
        if not (gpu := known_gpu(name)) or gpu.parent:
            continue
        for other, price_share in _cheaper(gpu, others, rates):
            speed = min(other.bandwidth_gb_s / gpu.bandwidth_gb_s, _tflops(other) / _tflops(gpu), 1)
            slowdown = 1 - spells.utilisation + np.maximum(spells.utilisation, spells.load / speed)
            fits = (
                (spells.gpu == name) & (spells.needed_mib <= other.memory_mib) & (slowdown <= MOST_SLOWDOWN)
            )
            is_best = fits & (price_share * slowdown < spells.cost)
            spells.loc[is_best, "cost"] = price_share * slowdown
            spells.loc[is_best, "smaller"] = other.name
    spells = spells[spells.cost < 1]
    return working.join(spells[["smaller"]].assign(saved=1 - spells.cost), on="spell", how="inner")


def _tflops(gpu: Gpu) -> float:
    return gpu.peak_tflops.get("fp16", gpu.peak_tflops["fp32"])


def _cheaper(gpu: Gpu, others: Collection[str], rates: GpuRates) -> list[tuple[Gpu, float]]:
    """Each with its price over the GPU's."""
    slices = [(it, share_of_card(it)) for it in catalogue().values() if it.parent == gpu.name]
    rivals = [it for it in map(known_gpu, others) if it and it.vendor == gpu.vendor]
    return [
        (it, share)
        for it, share in (*slices, *((it, rates.usd(it.name) / rates.usd(gpu.name)) for it in rivals))
        if share < 0.9
    ]
