"""``gpucast.rank``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpucast._api import Model, _shipped

if TYPE_CHECKING:
    from gpucast_planner.answers.rankings import Ranking


def rank(
    workload: Mapping[str, Any] | str | os.PathLike[str],
    candidates: Sequence[object] | Mapping[str, Any] | None = None,
    *,
    objective: str = "runtime",
    prices: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    slo: Mapping[str, float] | None = None,
    model: Model | None = None,
) -> Ranking:
    """Rank GPUs or nodes for a workload, as ``POST /v1/rank`` does.

    An LLM with no ``tp`` gets, on each GPU, the ``setup`` that carries its whole load for the least cost.

    Parameters
    ----------
    workload
        A query without its ``gpu``, or the path of a file that holds one, such as a job profile.
    candidates
        GPUs' names, spec sheets, or nodes such as ``{"name": "n1", "gpu": "h100", "gpus": 8}``. Or Kubernetes
        Nodes, as ``kubectl get nodes -o json`` prints them. By default every whole GPU in the catalogue.
    objective
        ``runtime``, ``energy`` or ``cost``.
    prices
        Dollars for a GPU-hour, by GPU, or a price file. They replace the model's table.
    slo
        What a setup must meet: ``ttft_ms`` and ``tpot_ms`` for serving, or ``deadline_days`` for training.
    model
        From :func:`load_model`. By default the shipped one.

    Returns
    -------
    ``ranking``, the best first, and ``dropped``, each with its reason. See ``docs/schedulers.md``.

    Raises
    ------
    InputError
        For a bad workload or candidate. A GPU that is unknown or too small is dropped instead.
    """
    from gpucast_data.io.documents import read_document
    from gpucast_planner.ranking.rank import rank_here

    if isinstance(workload, str | os.PathLike):
        workload = read_document(os.fspath(workload), "workload")
    predictor = (model or _shipped())._predictor
    document = {"workload": workload, "candidates": candidates, "objective": objective, "prices": prices}
    return rank_here(document | {"slo": slo}, predictor)
