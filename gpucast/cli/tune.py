"""``gpucast tune``: choose the tile of a GEMM."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpucast.cli.options import JsonOption, ModelOption
from gpucast.cli.output import errors_as_json, print_json, print_table, print_warnings
from gpucast_data.gpus.sheet import gpu_value
from gpucast_data.io.cells import field_value
from gpucast_data.io.formatting import BYTES, TIME_MS, Units, quantity
from gpucast_data.schema.answers import ENDS, Estimate
from gpucast_data.schema.errors import InputError

if TYPE_CHECKING:
    from gpucast.cli.tune_measure import TileTimings
    from gpucast_models.tiles.learned import Reading
    from gpucast_models.tiles.ranking import TileRanking

app = typer.Typer(
    no_args_is_help=True,
    help="Choose a kernel's tile.\n\n\b\nExample:\n  gpucast tune gemm --gpu h100 --m 512 --n 4096 --k 4096",
)

_TILE_HEADS, _READING_HEADS = ("tile", "warps", "stages"), ("runtime", "power", "energy")
_UNITS: dict["Reading", Units] = {
    "runtime_ms": TIME_MS,
    "power_w": ((1, "W"),),
    "energy_j": ((1e-6, "uJ"), (1e-3, "mJ"), (1, "J")),
}


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command(short_help="Rank the tile configurations of a matrix multiplication.")
def gemm(
    m: Annotated[str | None, _text("N", "Rows of the result (tokens).  [required]")] = None,
    n: Annotated[str | None, _text("N", "Columns of the result.  [required]")] = None,
    k: Annotated[str | None, _text("N", "The dimension that is summed over.  [required]")] = None,
    batch: Annotated[str, _text("N", "Independent products.")] = "1",
    gpu: Annotated[
        str | None,
        _text("NAME|FILE", "A name or a .json spec sheet. With --measure, by default the GPU here."),
    ] = None,
    dtype: Annotated[str, _text("TEXT", "bf16, fp16, tf32 or fp32.")] = "bf16",
    objective: Annotated[str, _text("runtime|energy", "What to make least.")] = "runtime",
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many tiles to show, and to time.")] = 5,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time them here, beside the last-ranked tile and PyTorch.")
    ] = False,
    device: Annotated[int, typer.Option(min=0, metavar="N", help="The GPU to time on, as CUDA counts.")] = 0,
    store: Annotated[
        Path | None, _text("FOLDER", "For the timings.  [default: measurements/ in $GPUCAST_HOME]")
    ] = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Try --measure on the CPU. Its timings say nothing of a GPU.")
    ] = False,
    as_json: JsonOption = False,
    model: ModelOption = None,
) -> None:
    """Rank the tile sizes, warps and stages of a Triton matrix multiplication, for one shape and GPU.

    \b
    Example:
      gpucast tune gemm --gpu h100 --m 512 --n 4096 --k 4096
      gpucast tune gemm --m 512 --n 4096 --k 4096 --objective energy --measure
    """
    from gpucast_data.queries.parsing import KERNEL_OPS
    from gpucast_models.loading import find_bundle
    from gpucast_models.tiles.ranking import rank_tiles

    with errors_as_json(as_json):
        if not measure and (store or simulate or device):
            raise InputError("measure", "--device, --store and --simulate go with --measure.")
        sizes = {"m": m, "n": n, "k": k, "batch": batch}
        query = {name: field_value(KERNEL_OPS.fields("gemm")[name], text) for name, text in sizes.items()}
        query |= {"op": "gemm", "dtype": dtype, "gpu": gpu_value(gpu)}
        bundle, objective = find_bundle(model), objective.strip().lower()
        if measure:
            from gpucast.cli.tune_measure import rank_and_measure

            answer, timings = rank_and_measure(bundle, query, objective, top, device, store, simulate)
        else:
            answer, timings = rank_tiles(bundle, query, objective), None
    if as_json:
        shown = {"tiles": answer["tiles"][:top], "fitting": len(answer["tiles"])}
        print_json({**answer, **({"measured": timings} if timings else {}), **shown})
        return
    _print_ranking(answer, top)
    if timings:
        _print_measured(timings, objective)
    print_warnings(answer["warnings"])


def _print_ranking(answer: "TileRanking", top: int) -> None:
    print(f"{answer['dtype']} GEMM tiles on {answer['gpu']}, by {answer['objective']} ({answer['basis']})\n")
    heads = [*_TILE_HEADS, "shared", "registers", "occupancy", "waves", *_READING_HEADS]
    rows = [
        [
            *_named(tile["tile"], tile["num_warps"], tile["num_stages"]),
            quantity(tile["shared_bytes"], BYTES),
            str(tile["registers"]),
            f"{tile['occupancy']:.0%}",
            f"{tile['waves']:,.2f}",
            _predicted(tile["runtime_ms"], "runtime_ms") or f"{tile['relative_runtime']:.2f}x",
            _predicted(tile["power_w"], "power_w") or "-",
            _predicted(tile["energy_j"], "energy_j") or f"{tile['relative_energy']:.2f}x",
        ]
        for tile in answer["tiles"][:top]
    ]
    print_table([heads, *rows], right_aligned=range(1, len(heads)))
    reasons = Counter(tile["exceeds"] for tile in answer["left_out"])
    print(
        f"\n{len(answer['tiles'])} tiles fit. Left out: {reasons['shared_memory']} that exceed shared memory "
        f"and {reasons['registers']} that exceed the registers."
    )


def _predicted(estimate: Estimate | None, reading: "Reading") -> str | None:
    return estimate and "{} ({} to {})".format(*(quantity(estimate[end], _UNITS[reading]) for end in ENDS))


def _print_measured(measured: "TileTimings", objective: str) -> None:
    title = "Simulated on the CPU. These are not a GPU's figures." if measured["simulated"] else "Measured"
    print(f"\n{title}\n")
    rows = [
        [
            *_named(row["tile"], row["num_warps"], row["num_stages"]),
            str(row["rank"] or "-"),
            *(quantity(value, units) if (value := row[name]) else "-" for name, units in _UNITS.items()),
            row["failure"] or row["disturbance"] or "",
        ]
        for row in (*measured["tiles"], measured["library"])
    ]
    print_table([[*_TILE_HEADS, "rank", *_READING_HEADS, ""], *rows], range(1, 7))
    print()
    if best := measured["best"]:
        print("Best for {}: {tile} with {num_warps} warps and {num_stages} stages".format(objective, **best))
    if (ratio := measured["speed_up"]) is not None:
        print(f"Speed-up from tile choice: {ratio:.2f}x, the fastest of these tiles against the slowest")
    if (share := measured["power_saving"]) is not None:
        print(f"Power saving from tile choice: {share:.0%}, the lowest draw against the highest")
    if (share := measured["energy_saving"]) is not None:
        print(f"Energy saving from tile choice: {share:.0%}, the least for one call against the most")
    if (ratio := measured["speed_over_library"]) is not None:
        print(f"The best tile runs at {ratio:.2f}x the speed of PyTorch's kernel")


def _named(tile: str | None, num_warps: int | None, num_stages: int | None) -> list[str]:
    return [tile or "PyTorch", str(num_warps or "-"), str(num_stages or "-")]
