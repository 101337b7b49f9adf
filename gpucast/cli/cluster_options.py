"""The options that every ``gpucast cluster`` subcommand reads a cluster by."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from gpucast.cli.output import errors_as_json, progress_if_long
from gpucast.cli.query_commands import field_option, parameter
from gpucast_data.fields import built, fields_of
from gpucast_data.io.cells import field_value
from gpucast_data.readers.cluster.options import ClusterSources, ReadingOptions

_SOURCES = {
    "jobs": Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="sacct's output, Kubernetes' pods, or a table of jobs."),
    ],
    "nodes": Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="scontrol's, sinfo's or Kubernetes' nodes, or a table."),
    ],
    "metrics": Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Saved metrics of dcgm-exporter or vLLM. Repeat it for several."),
    ],
    "prometheus": Annotated[
        str | None, typer.Option(metavar="URL", help="A Prometheus server to read them from.")
    ],
}
_SUPPLIED = ("cluster", "options", "inputs", "progress")


def reads_cluster(
    command: Callable[..., Callable[[], None] | None], *, serving: bool = False
) -> Callable[..., None]:
    """Give a subcommand the options of a cluster. It is passed those of these that it has parameters for:

    ``cluster``; ``inputs``, the paths that an output must not replace; ``progress``; and ``options``, whose
    annotation is a dataclass of declared fields, which become options too. It may return a function that
    prints, which is called once the progress bar is gone.
    """
    own = signature(command).parameters
    declared = [ReadingOptions, *([own["options"].annotation] if "options" in own else [])]

    @wraps(command)
    def run(**given: Any) -> None:
        from gpucast_data.readers.cluster.reading import read_cluster

        with errors_as_json(given.get("as_json", False)), progress_if_long() as progress:
            reading, *options = (_declared(kind, given) for kind in declared)
            sources = ClusterSources(**{name: it for name in _SOURCES if (it := given[name]) is not None})
            given |= {
                "cluster": read_cluster(sources, reading, progress, serving=serving),
                "options": options and options[0],
                "inputs": [sources.jobs, sources.nodes, *sources.metrics],
                "progress": progress,
            }
            show = command(**{name: given[name] for name in own})
        if show:
            show()

    run.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            *(parameter(name, option) for name, option in _SOURCES.items()),
            *(it.replace(kind=Parameter.KEYWORD_ONLY) for name, it in own.items() if name not in _SUPPLIED),
            *(
                parameter(name, field_option(it))
                for kind in declared[::-1]
                for name, it in fields_of(kind).items()
            ),
        ]
    )
    run.__annotations__ = {}
    return run


def _declared(kind: type, given: Mapping[str, Any]) -> Any:
    return built(
        kind, {name: field_value(it, given[name]) for name, it in fields_of(kind).items()}, "cluster"
    )
