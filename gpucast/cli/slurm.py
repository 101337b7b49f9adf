"""``gpucast slurm``."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from gpucast.cli.options import GpuOption, JsonOption, ModelOption, local_predictor
from gpucast.cli.output import errors_as_json, print_json, print_warnings
from gpucast.cli.predict_job import JOB_TIME_MS
from gpucast.cli.query_commands import add_field_options
from gpucast.cli.workload_files import WorkloadArgument, workload_value
from gpucast_data.fields import built, checked, fields_of
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.cells import field_value
from gpucast_data.io.formatting import counted, duration, interval_text, percent, printable, quantity
from gpucast_data.readers.cluster.options import ClusterSources, ReadingOptions
from gpucast_data.schema.answers import ENDS
from gpucast_data.schema.errors import InputError
from gpucast_planner.answers.rankings import SlurmRequest
from gpucast_planner.cluster.forecast_answers import NextJobRequest
from gpucast_planner.cluster.forecast_options import NextJobOptions
from gpucast_planner.ranking.slurm import SlurmOptions, slurm_request

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster

_OF_WORKLOAD, _OF_HISTORY = fields_of(SlurmOptions), fields_of(NextJobOptions)
_OF_READING = {
    name: fields_of(ReadingOptions)[name] for name in ("timezone", "sacct_format", "gpus_per_node")
}
_FIELDS = _OF_READING | _OF_HISTORY | _OF_WORKLOAD


def slurm(
    workload: Annotated[str | None, *get_args(WorkloadArgument)[1:]] = None,
    gpu: GpuOption = None,
    jobs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Go by this job history, in the place of a workload.")
    ] = None,
    nodes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="sinfo's output, with the partitions' limits.")
    ] = None,
    directives: Annotated[
        bool, typer.Option("--directives", help="Print #SBATCH lines, for a script.")
    ] = False,
    as_json: JsonOption = False,
    bundle: ModelOption = None,
    **given: Any,
) -> None:
    """Print the --gres and --time that a job needs.

    For a workload, the time is the runtime's 99th percentile plus 5 minutes for start-up, unless you say
    otherwise. With --jobs it is the safe limit of `gpucast cluster backtest`, for a job of that --user and
    --name. The options go to stdout, and how they were reached to stderr.

    \b
    Example:
      sbatch $(gpucast slurm job.json --gpu a100 --steps 20000) train.sh
    """
    answer: SlurmRequest | NextJobRequest
    with errors_as_json(as_json):
        values = {name: field_value(field, given[name]) for name, field in _FIELDS.items()}
        if (workload is None) == (jobs is None):
            raise InputError(
                "workload", "Give either a WORKLOAD or a job history in --jobs.", "missing_field"
            )
        usable = _OF_HISTORY | _OF_READING if jobs else _OF_WORKLOAD
        if unused := [name for name, value in values.items() if value is not None and name not in usable]:
            option, other = unused[0].replace("_", "-"), "a WORKLOAD" if jobs else "--jobs"
            raise InputError(unused[0], f"--{option} applies only with {other}.")
        if workload is None:
            answer, explanation = _by_history(ClusterSources(jobs=jobs, nodes=nodes), gpu, values)
        else:
            options = built(SlurmOptions, values, "slurm")
            query = workload_value(workload)
            on = query.get("gpu") if gpu is None else gpu_value(gpu)
            predictor = local_predictor(bundle)
            inventory = _cluster(ClusterSources(nodes=nodes)).inventory if nodes else None
            answer = slurm_request(query, on, options, predictor.prices, predictor.predict_many, inventory)
            explanation = _explanation(answer)
    if as_json:
        print_json(answer)
        return
    arguments = answer["arguments"]
    print("\n".join(f"#SBATCH {it}" for it in arguments) if directives else " ".join(arguments), flush=True)
    print(printable(explanation), file=sys.stderr)
    print_warnings(answer["warnings"])


def _cluster(sources: ClusterSources, options: ReadingOptions | None = None) -> "Cluster":
    from gpucast_data.readers.cluster.reading import read_cluster

    return read_cluster(sources, options)


def _by_history(
    sources: ClusterSources, gpu: str | None, values: Mapping[str, object]
) -> tuple[NextJobRequest, str]:
    from gpucast_planner.cluster.next_job import next_job_request

    options = built(NextJobOptions, values, "slurm")
    cluster = _cluster(sources, ReadingOptions(gpu=gpu, **checked(_OF_READING, values, "slurm")))
    answer = next_job_request(cluster, options)
    spans = [
        f"{verb} {duration(it['value'])} (90% interval {interval_text(it, duration)})"
        for verb, it in (("take", answer["runtime_s"]), ("wait", answer["wait_s"]))
        if it
    ]
    explanation = f"Going by {counted(answer['like_jobs'], 'like job')}, it should {', and '.join(spans)}."
    if answer["chance_cut"]:
        asked_s = answer["job"]["asked_limit_s"]
        other = f"a limit of {duration(asked_s)}" if asked_s else "no limit"
        explanation += (
            f" The chance that this limit ends it sooner than {other} is {percent(answer['chance_cut'])}."
        )
    return answer, explanation


def _explanation(answer: SlurmRequest) -> str:
    value, low, high = (quantity(answer["runtime_ms"][end], JOB_TIME_MS) for end in ENDS)
    allowed = quantity(answer["runtime_at_percentile_ms"], JOB_TIME_MS)
    return (
        f"The job should take {value} (90% interval {low} to {high}, {answer['basis']}). The limit is "
        f"{allowed} at percentile {answer['percentile']:g}, "
        f"plus {answer['startup_minutes']:g} min for start-up, rounded up to a minute."
    )


add_field_options(slurm, _FIELDS)
