"""``gpucast plan``: a subcommand for each kind of plan."""

import os
from collections.abc import Iterator
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated

import typer

from gpucast.cli.options import JsonOption, ModelOption, local_predictor
from gpucast.cli.output import (
    errors_as_json,
    print_json,
    progress_if_long,
)
from gpucast.cli.plan_tables import print_plan
from gpucast_data.io.flattening import csv_text
from gpucast_data.io.outputs import check_output, write_output
from gpucast_planner.export.tables import tables_of
from gpucast_planner.plans.kinds import EXPORTING, KINDS, answer_plan

app = typer.Typer(
    no_args_is_help=True,
    help="Plan deployments and fleets from a YAML or JSON file.\n\n"
    "\b\nExample:\n  gpucast plan fleet examples/fleet.yaml",
)

_File = Annotated[Path, typer.Argument(metavar="FILE", help="The plan, as docs/planning.md describes it.")]
_Report = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write one self-contained HTML page.")
]
_Csv = Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Also write the main table.")]
_Export = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also write Kubernetes manifests, and scripts to launch and check it."),
]
_Ray = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Plan the cases on this Ray cluster.")
]


def _add(kind: str) -> None:
    def command(
        file: _File,
        as_json: JsonOption = False,
        report: _Report = None,
        csv: _Csv = None,
        export: _Export = None,
        model: ModelOption = None,
        ray: _Ray = None,
    ) -> None:
        from gpucast_data.io.documents import read_document
        from gpucast_data.io.folders import new_folder

        with errors_as_json(as_json):
            document, predictor = read_document(file, "plan"), local_predictor(model)
            inputs = [file, *(file.parent / os.path.expanduser(text) for text in _texts_in(document))]  # noqa: PTH111
            for option, path, other in (("csv", csv, report), ("report", report, csv)):
                if path:
                    check_output(path, option, [*inputs, other])
            with new_folder(export, "export") as keep, progress_if_long() as progress:
                answer = answer_plan(
                    kind, document, predictor, file.parent, progress=progress, ray_address=ray, export=keep
                )
        (print_json if as_json else print_plan)(answer)
        if export and not as_json:
            print(f"To deploy it, read {export / 'README.txt'}.")
        if csv:
            write_output(csv, csv_text(list(tables_of(answer).values())[1]).encode("utf-8-sig"), "csv")
        if report:
            from gpucast_planner.export.report import report_html
            from gpucast_planner.plans.search import front_beside

            front = front_beside(answer, document, predictor, file.parent)
            write_output(report, report_html(answer, front).encode(), "report")

    is_taken = {"ray": kind == "sweep", "export": kind in EXPORTING}
    taken = [it for it in signature(command).parameters.values() if is_taken.get(it.name, True)]
    command.__signature__ = Signature(taken)  # type: ignore[attr-defined]
    summary = KINDS[kind].summary
    help_text = f"{summary}\n\n\b\nExample:\n  gpucast plan {kind} examples/{kind}.yaml --report plan.html"
    app.command(kind, help=help_text, short_help=summary)(command)


def _texts_in(value: object) -> Iterator[str]:
    """Every text in a plan, as any may name a file that an output must not overwrite."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


for _kind in KINDS:
    _add(_kind)
