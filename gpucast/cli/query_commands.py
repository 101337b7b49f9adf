"""The subcommands of ``gpucast predict``: options from an op's fields, and the answer's output."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from gpucast.cli.answer_tables import print_answer
from gpucast.cli.options import GpuOption, JsonOption, ModelOption, PricesOption, local_predictor
from gpucast.cli.output import errors_as_json, print_json
from gpucast_data.fields import Field
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.cells import field_value
from gpucast_data.io.formatting import cell_text
from gpucast_data.schema.answers import ENDS, Answer
from gpucast_models.workloads.registry import OPS

if TYPE_CHECKING:
    from gpucast_models.predictor import Predictor

_Answer = TypeVar("_Answer")


def respond(
    context: typer.Context,
    predict: Callable[["Predictor"], _Answer],
    show: Callable[[_Answer], None],
) -> None:
    """--json, --model and --prices may stand before the subcommand or after it."""
    own, before = context.params, context.parent.params if context.parent else {}
    as_json = own["as_json"] or before["as_json"]
    model = before["model"] if own["bundle"] is None else own["bundle"]
    with errors_as_json(as_json):
        answer = predict(local_predictor(model, own.get("prices") or before["prices"]))
    (print_json if as_json else show)(answer)


@dataclass(frozen=True, kw_only=True)
class PositionalFields:
    """A command's positional argument, and the fields of the query that ``read`` makes of it."""

    metavar: str
    help: str
    fields: Collection[str]
    read: Callable[[str], Mapping[str, object]]
    name: str = "subject"


LLM_SUBJECT = PositionalFields(
    metavar="MODEL",
    help="A Hugging Face id, or the path of a config.json or its folder.",
    fields=("model",),
    read=lambda text: {"model": text},
)
# A query must give its lengths, but a person's first question need not.
USUAL_LENGTHS = {"input_tokens": "1024", "output_tokens": "256"}
# Sizes for the examples in --help. Any other required field shows its first choice, or 4096.
_EXAMPLE_VALUES = {
    "batch": 8,
    "bytes": 2**26,
    "elements": 2**24,
    "experts": 8,
    "gpus": 8,
    "head_dim": 128,
    "heads": 32,
    "height": 56,
    "in_channels": 64,
    "intermediate": 14336,
    "kernel_size": 3,
    "out_channels": 128,
    "q_len": 1,
    "top_k": 2,
}


def add_plain_command(app: typer.Typer, op: str) -> None:
    """Add ``gpucast predict OP``, made from the op's declaration alone."""
    add_query_command(app, op, op, example=_example(op), show=_show_every_field)


def add_query_command(
    app: typer.Typer,
    name: str,
    op: str,
    *,
    example: str,
    subject: PositionalFields | None = None,
    show: Callable[[Any], None],
) -> None:
    """Add ``gpucast predict NAME``. ``show`` prints an answer for people."""
    fields = {key: field for key, field in OPS.fields(op).items() if not subject or key not in subject.fields}

    def command(context: typer.Context, gpu: str | None, **given: Any) -> None:
        def query() -> dict[str, object]:
            values = {key: field_value(field, given[key]) for key, field in fields.items()}
            stated = {key: it for key, it in {"gpu": gpu_value(gpu), **values}.items() if it is not None}
            return {"op": op, **(subject.read(given[subject.name]) if subject else {}), **stated}

        respond(context, lambda predictor: predictor.predict(query()), show)

    # Every option is optional text here, so that the query's own checks word each error.
    options = {"gpu": GpuOption} | {key: field_option(field) for key, field in fields.items()}
    if "usd_per_gpu_hour" in fields:
        options["prices"] = PricesOption
    positional = subject and Annotated[str, typer.Argument(metavar=subject.metavar, help=subject.help)]
    command.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            parameter("context", typer.Context, Parameter.empty),
            *([parameter(subject.name, positional, Parameter.empty)] if subject else []),
            *(parameter(key, option, None) for key, option in options.items()),
            parameter("as_json", JsonOption, False),
            parameter("bundle", ModelOption, None),
        ]
    )
    summary = OPS.declarations[op].__doc__
    app.command(name, help=f"{summary}\n\n\b\nExample:\n  {example}", short_help=summary)(command)


def parameter(name: str, annotation: object, default: object = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def add_field_options(
    command: Callable[..., None], fields: Mapping[str, Field], repeatable: Collection[str] = ()
) -> None:
    """An option for each field takes the place of the command's last parameter, ``**given``."""
    *own, _ = signature(command).parameters.values()
    added = [parameter(name, field_option(it, repeatable=name in repeatable)) for name, it in fields.items()]
    command.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]


def field_option(field: Field, *, repeatable: bool = False) -> object:
    spellings = dict.fromkeys((_dashed(field.name), field.name))
    help_text = field.help
    if field.choices:
        help_text += f" One of: {', '.join(field.choices)}."
    if field.required or field.default is not None:
        help_text += "  [required]" if field.required else f"  [default: {str(field.default).lower()}]"
    if field.type == "boolean":
        flags = (f"--{name}/--no-{name}" for name in spellings)
        return Annotated[bool | None, typer.Option(*flags, help=help_text, show_default=False)]
    metavar = {"integer": "N", "number": "X"}.get(field.type, "TEXT")
    option = typer.Option(*(f"--{name}" for name in spellings), help=help_text, metavar=metavar)
    return Annotated[list[str] | None, option] if repeatable else Annotated[str | None, option]


def _show_every_field(answer: Answer) -> None:
    own = ((name, value) for name, value in answer.items() if name not in Answer.__annotations__)
    print_answer(answer, facts=[(name.replace("_", " "), _as_text(value)) for name, value in own])


def _as_text(value: object) -> str:
    if isinstance(value, dict) and tuple(value) == ENDS:
        return "{} ({} to {})".format(*map(cell_text, value.values()))
    return cell_text(value)


def _example(op: str) -> str:
    required = (field for field in OPS.fields(op).values() if field.required)
    options = (f"--{_dashed(field.name)} {_example_value(field)}" for field in required)
    return f"gpucast predict {op} --gpu h100-sxm {' '.join(options)}"


def _example_value(field: Field) -> object:
    return field.choices[0] if field.choices else _EXAMPLE_VALUES.get(field.name, 4096)


def _dashed(name: str) -> str:
    return name.replace("_", "-")
