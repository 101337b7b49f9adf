"""What ``compare`` and ``rank`` share: the options that size an LLM, and a setup's cells."""

from typing import Annotated

import typer

from gpucast_data.io.flattening import Row
from gpucast_planner.answers.rankings import Setup

TtftOption = Annotated[
    str | None, typer.Option(metavar="X", help="For serving: the longest time to the first token.")
]
TpotOption = Annotated[
    str | None, typer.Option(metavar="X", help="For serving: the longest time for each later token.")
]
DeadlineOption = Annotated[
    str | None, typer.Option(metavar="X", help="For training: the longest that the run may take.")
]


def setup_cells(setup: Setup | None) -> Row:
    if not setup:
        return {}
    return {
        "GPUs": setup["gpus"],
        "layout": setup["words"] or None,
        "$ an hour": setup["usd_per_hour"],
        "$ a million in": setup["usd_per_million_input_tokens"],
        "$ a million out": setup["usd_per_million_output_tokens"],
        "days": setup["days"],
        "$ in all": setup["usd"],
    }
