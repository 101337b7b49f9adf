"""``gpucast.plan``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from gpucast._api import Model, _shipped
from gpucast._display import displayed_tables

if TYPE_CHECKING:
    from gpucast_planner.answers import tables

_Plan = Mapping[str, Any] | str | os.PathLike[str]
_Folder = str | os.PathLike[str] | None


@overload
def plan(kind: Literal["search"], plan: _Plan, *, model: Model | None = None) -> tables.SearchTables: ...
@overload
def plan(
    kind: Literal["fleet"], plan: _Plan, *, model: Model | None = None, export: _Folder = None
) -> tables.FleetTables: ...
@overload
def plan(
    kind: Literal["replay"], plan: _Plan, *, model: Model | None = None, export: _Folder = None
) -> tables.ReplayTables: ...
@overload
def plan(
    kind: Literal["split"], plan: _Plan, *, model: Model | None = None, export: _Folder = None
) -> tables.SplitTables: ...
@overload
def plan(kind: Literal["power"], plan: _Plan, *, model: Model | None = None) -> tables.PowerTables: ...
@overload
def plan(kind: Literal["buy"], plan: _Plan, *, model: Model | None = None) -> tables.BuyTables: ...
@overload
def plan(kind: Literal["compute"], plan: _Plan, *, model: Model | None = None) -> tables.ComputeTables: ...
@overload
def plan(kind: Literal["sweep"], plan: _Plan, *, model: Model | None = None) -> tables.SweepTables: ...
@overload
def plan(
    kind: str, plan: _Plan, *, model: Model | None = None, export: _Folder = None
) -> Mapping[str, Any]: ...
def plan(kind: str, plan: _Plan, *, model: Model | None = None, export: _Folder = None) -> Mapping[str, Any]:
    """Plan a deployment or a fleet, as ``gpucast plan KIND`` does.

    Parameters
    ----------
    kind
        ``search``, ``fleet``, ``replay``, ``split``, ``power``, ``buy``, ``compute`` or ``sweep``.
    plan
        The plan that ``docs/planning.md`` describes, or the path of its YAML or JSON file.
    model
        From :func:`load_model`. By default the shipped one.
    export
        For ``fleet``, ``replay`` and ``split``: a new folder for the files that deploy the plan.

    Returns
    -------
    A DataFrame for each table of the answer. ``summary`` has one row, with columns such as ``usd_per_hour``
    and ``replay_slo_attainment``. ``assumptions`` and ``warnings`` have a row for each sentence, and
    ``notices`` has the warnings with their codes.

    Raises
    ------
    InputError
        For a bad plan, or an SLO that nothing meets. Its ``field`` names what binds.
    """
    import pandas as pd

    from gpucast_data.io.documents import read_document
    from gpucast_data.io.folders import new_folder
    from gpucast_planner.export.tables import tables_of
    from gpucast_planner.plans.kinds import answer_plan

    document, folder = (
        (read_document(Path(plan), "plan"), Path(plan).parent)
        if isinstance(plan, str | os.PathLike)
        else (plan, Path())
    )
    with new_folder(Path(export) if export else None, "export") as keep:
        answer = answer_plan(kind, document, (model or _shipped())._predictor, folder, export=keep)
    return displayed_tables({name: pd.DataFrame(rows) for name, rows in tables_of(answer).items()})
