"""``gpucast audit``."""

from pathlib import Path
from typing import Annotated

import typer

from gpucast.cli.options import JsonOption, ModelOption, local_predictor
from gpucast.cli.output import print_json, print_table, print_warnings
from gpucast_data.io import home
from gpucast_data.io.formatting import percent


def audit(
    folder: Annotated[
        Path | None,
        typer.Option(
            "--store",
            metavar="FOLDER",
            help="Where `gpucast collect audit` wrote.  [default: measurements/ in $GPUCAST_HOME]",
        ),
    ] = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print gpucast's error on each part of what `gpucast collect audit` measured. Needs no GPU.

    \b
    Example:
      gpucast audit --store rows
    """
    from gpucast.cli.audit_scores import score_audit

    report = score_audit(folder or home.store_folder(), local_predictor(model))
    print_warnings(report["warnings"])
    if as_json:
        print_json(report)
        return
    rows = [
        (
            *(score["gpu"], score["part"], score["reading"], f"{score['rows']:,}"),
            *map(percent, (score["median"], score["mean"])),
            f"{score['bias']:+.0%}",
            "" if score["coverage"] is None else percent(score["coverage"]),
            f"{score['worst']['predicted'] / score['worst']['measured'] - 1:+.0%}",
            score["worst"]["case"],
        )
        for score in report["scores"]
    ]
    header = ("gpu", "part", "reading", "rows", "median", "mean", "bias", "coverage", "worst", "on")
    print_table([header, *rows], right_aligned=range(3, 9))
    print("\nErrors are shares of what was measured. A sign of + means that gpucast says too much.")
