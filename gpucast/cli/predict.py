"""``gpucast predict``: one query from options, or a file of them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli import predict_compile, predict_job, predict_llm, predict_mlir, predict_torch
from gpucast.cli.answer_tables import print_answers
from gpucast.cli.options import JsonOption, ModelOption, PricesOption, local_predictor
from gpucast.cli.output import print_error, print_json, print_warnings
from gpucast.cli.query_commands import add_plain_command
from gpucast_data.schema.answers import Answer, ErrorAnswer, failed
from gpucast_data.schema.errors import InputError
from gpucast_models.workloads.registry import OPS

if TYPE_CHECKING:
    from gpucast_models.predictor import Predictor

app = typer.Typer(no_args_is_help=True, subcommand_metavar="[OP [FIELDS]...]")


@app.callback(invoke_without_command=True)
def predict(
    context: typer.Context,
    path: Annotated[
        str | None,
        typer.Option("--input", metavar="FILE", help="Queries as JSON Lines, JSON or CSV; - reads stdin."),
    ] = None,
    as_json: JsonOption = False,
    model: ModelOption = None,
    prices: PricesOption = None,
) -> None:
    """Predict one workload, or each one in a file.

    With --input and --json, each query gets one line, in order. One that fails gets an error in
    its place, the others are still answered, and the exit status is 1.

    \b
    Examples:
      gpucast predict gemm --gpu h100 --m 4096 --n 14336 --k 4096
      gpucast predict --input queries.csv --json
    """
    if (path is None) == (context.invoked_subcommand is None):
        context.fail("Give either an op, such as gemm, or --input FILE.")
    if path is not None:
        _predict_file(path, as_json, model, prices)


def _predict_file(path: str, as_json: bool, model: str | None, prices: str | None) -> None:
    from gpucast_data.readers.query_files import read_queries

    file = read_queries(path, OPS)
    print_warnings(file.warnings)
    failures: list[str] = []
    answers = _answers(local_predictor(model, prices), file.entries, failures)
    if as_json:
        for _, answer in answers:
            print_json(answer)
    else:
        print_answers(answers)
    if failures:
        print_error(f"{len(failures)} of {len(file.entries)} queries failed. The first is {failures[0]}")
        raise typer.Exit(1)


def _answers(
    predictor: "Predictor", entries: Sequence[tuple[str, object]], failures: list[str]
) -> Iterator[tuple[str, Answer | ErrorAnswer]]:
    """Each entry's place and answer, one at a time so that none pile up. Errors also go in ``failures``."""
    for place, query in entries:
        answer = query.to_json() if isinstance(query, InputError) else predictor.predict_many([query])[0]
        if failed(answer):
            failures.append(f"{place}: {answer['error']['message']}")
        yield place, answer


# These ops take a file or a model as their argument, and show more. Any other op gets a plain command.
_OWN_COMMANDS = {
    "mlir": predict_mlir.add,
    "llm_inference": predict_llm.add_serving,
    "llm_training": predict_llm.add_training,
    "job": predict_job.add,
}
for _op in OPS.declarations:
    if _op in _OWN_COMMANDS:
        _OWN_COMMANDS[_op](app)
    else:
        add_plain_command(app, _op)
predict_compile.add(app)
predict_torch.add(app)
