"""``gpucast cluster serving``."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpucast.cli.bundle_out import BundleOut, OverwriteOption
from gpucast.cli.cluster_options import reads_cluster
from gpucast.cli.options import JsonOption, ModelOption, PricesOption
from gpucast.cli.output import print_json, print_sentences, print_table, print_warnings
from gpucast_data.io.formatting import cell_text, counted
from gpucast_data.io.outputs import check_output, write_output
from gpucast_data.readers.prices import read_prices
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.progress import Progress
from gpucast_planner.cluster.serving_types import (
    ClusterServing,
    ObservedLoad,
    ServedDeployment,
    ServingOptions,
)

if TYPE_CHECKING:
    from gpucast_data.readers.cluster.reading import Cluster


@partial(reads_cluster, serving=True)
def serving(
    cluster: "Cluster",
    options: ServingOptions,
    inputs: list[Path],
    progress: Progress,
    prices: PricesOption = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan file, for 'gpucast plan'.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the calibrated bundle.")] = None,
    overwrite: OverwriteOption = False,
    model: ModelOption = None,
    as_json: JsonOption = False,
) -> Callable[[], None]:
    """Each vLLM deployment's traffic, how much more it holds, and the cheapest fleet for it.

    It calibrates on the servers' own latencies. Their metrics name no GPU, so give --gpu or DCGM's too.

    \b
    Example:
      gpucast cluster serving --metrics examples/made-up-vllm.prom.gz --gpu h100-sxm --prices h100-sxm=2.5
    """
    import yaml

    from gpucast_data.readers.measurements import Measured
    from gpucast_models.learning.calibrate import calibrate
    from gpucast_models.loading import find_bundle
    from gpucast_models.predictor import Predictor
    from gpucast_planner.cluster.serving import cluster_serving, plan_file

    target = out and BundleOut(out, overwrite)
    base = find_bundle(out if model is None and target and target.holds_one_to_keep() else model)
    if target:
        target.check(base)
    if plan:
        check_output(plan, "plan", [*inputs, prices])
    predictor = Predictor(base, local=True)
    table = predictor.prices if prices is None else read_prices(prices, "--prices")
    answer, runs = cluster_serving(cluster, options, predictor, table, progress)
    if plan:
        write_output(plan, yaml.safe_dump(plan_file(answer), sort_keys=False).encode(), "plan")
    if target:
        if not runs:
            raise InputError("out", " ".join(["Nothing was calibrated.", *answer["warnings"]]))
        target.save(calibrate(base, Measured(runs=runs))[0], base)

    def show() -> None:
        _print(answer)
        if plan:
            how = f" --model {out}" if out else ", which is calibrated only if you save a bundle with --out"
            print_sentences("Wrote the plan", [f"Run: gpucast plan fleet {plan}{how}"])

    return (lambda: print_json(answer)) if as_json else show


def _print(answer: ClusterServing) -> None:
    print(f"SLO: {answer['slo']}")
    for deployment in answer["deployments"]:
        print()
        print_table([("Deployment", deployment["name"]), *_rows(deployment)])
        print_sentences("Assumptions", deployment["assumptions"])
    print_warnings(answer["warnings"])


def _rows(it: ServedDeployment) -> Iterator[tuple[str, str]]:
    servers = _servers(it["replicas"], it["gpus_per_replica"], it["gpu"])
    yield "Runs on", servers + _rent(it["usd_per_hour"])
    yield "Traffic", _load(it["traffic"])
    if peak := it["peak"]:
        yield "Peak", f"{_load(peak)} ({peak['duration_s']:,.0f} s from {peak['start']})"
    if fit := it["calibration"]:
        after = "" if fit["tpot_error_after"] is None else f", and {fit['tpot_error_after']:.1%} after"
        before = f"TPOT was {fit['tpot_error_before']:.1%} off before"
        yield "Calibrated", f"on {counted(fit['loads'], 'load')}: {before}{after}"
        yield "Peak, replayed", _latencies(fit["replayed_ttft_ms"], fit["replayed_tpot_ms"])
    if (most := it["max_rate_rps"]) and (more := it["headroom"]):
        yield "Holds", "{value:,.3g} requests a second ({low:,.3g} to {high:,.3g})".format_map(most)
        yield "Headroom", "{value:+.0%} ({low:+.0%} to {high:+.0%})".format_map(more)
    else:
        yield "Headroom", "not known" + (f": give {', '.join(it['missing'])}" if it["missing"] else "")
    if needed := it["replicas_needed"]:
        usd = it["usd_per_hour"] and it["usd_per_hour"] * needed / it["replicas"]
        yield "Needs", _servers(needed, it["gpus_per_replica"], it["gpu"]) + _rent(usd)
    if fleet := it["cheapest"]:
        pools = (
            f"{_servers(pool['replicas'], pool['gpus_per_replica'], pool['gpu'])} ({pool['basis']})"
            for pool in fleet["pools"]
        )
        yield "Cheapest", " and ".join(pools) + _rent(fleet["usd_per_hour"])


def _rent(usd_per_hour: float | None) -> str:
    return f", ${usd_per_hour:,.2f} an hour" if usd_per_hour else ""


def _servers(replicas: int, gpus: int | None, gpu: str | None) -> str:
    return counted(replicas, "replica") + (f" of {gpus} x {gpu}" if gpus else f" on {gpu}" if gpu else "")


def _load(load: ObservedLoad) -> str:
    rate = f"{cell_text(load['rate_rps'])} requests a second" if load["rate_rps"] else ""
    lengths = f"{load['input_tokens']:,.0f} tokens in and {load['output_tokens']:,.0f} out"
    parts = (
        rate or counted(load["requests"], "request"),
        lengths,
        f"{load['prefix_cache_hit_rate']:.0%} cached",
    )
    return ", ".join(filter(None, (*parts, _latencies(load["ttft_ms"], load["tpot_ms"]))))


def _latencies(ttft_ms: float | None, tpot_ms: float | None) -> str:
    return ", ".join(f"{name} {ms:,.1f} ms" for name, ms in (("TTFT", ttft_ms), ("TPOT", tpot_ms)) if ms)
