"""``gpucast cluster``: a subcommand for each question about the cluster that people already have."""

import typer

from gpucast.cli.cluster_forecasts import backtest, whatif
from gpucast.cli.cluster_report import report
from gpucast.cli.cluster_serving import serving
from gpucast_data.readers.cluster.exports import EXPORTS

app = typer.Typer(
    no_args_is_help=True,
    help="Start from your cluster's jobs, nodes and metrics.\n\n"
    "\b\nExample:\n  gpucast cluster report --jobs examples/made-up-jobs.txt --report report.html",
)
app.command()(report)
app.command()(serving)
app.command()(backtest)
app.command()(whatif)


@app.command()
def exports() -> None:
    """Print the command that exports each kind of file. Each only reads.

    \b
    Example:
      gpucast cluster exports
    """
    for option, commands in EXPORTS.items():
        for system, command in commands.items():
            print(f"# --{option}: {system}\n{command}")
