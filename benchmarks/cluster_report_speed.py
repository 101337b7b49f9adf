"""A report on a million jobs, against pandas' read of the same file. Each runs in a process of its own.

Usage: python benchmarks/cluster_report_speed.py [JOBS]
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from made_up_cluster import HABITS, HEADER, nodes_text, sacct_line, scheduled_jobs

MOST_RATIO, MOST_GIB = 5, 2
WEEKS_4_S = 28 * 86_400
# Copies of the made-up cluster stand side by side, and run for this many months one after another.
MONTHS = 13


def write_files(folder: Path, count: int) -> None:
    jobs = [job for job in scheduled_jobs(np.random.default_rng(0)) if job.start_s]
    copies = -(-count // len(jobs) // MONTHS)
    with (folder / "jobs.txt").open("w") as file:
        file.write(HEADER)
        for number in range(count):
            turn, job = number // len(jobs), jobs[number % len(jobs)]
            month, copy = divmod(turn, copies)
            held = [(f"r{copy}-{node}", index) for node, index in job.held]
            line = sacct_line(number, replace(job, held=held), (month - MONTHS) * WEEKS_4_S + 61 * copy)
            name = HABITS[job.user][1]
            line = line.replace("|user", f"|r{copy}-user").replace(f"|{name}", f"|{name}-{number % 20_000}")
            file.write(line if "Unknown" not in line else _ended(line))
    header, *nodes = nodes_text().splitlines(keepends=True)
    (folder / "nodes.txt").write_text(header + "".join(f"r{n}-{it}" for n in range(copies) for it in nodes))


def _ended(line: str) -> str:
    """A job that was running at the end of its month was cancelled as it started."""
    cells = line.split("|")
    cells[5], cells[9], cells[10] = "CANCELLED", cells[8], "0"
    return "|".join(cells)


def measured(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak GiB, with Python's start."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), count)
        jobs, nodes = f"{name}/jobs.txt", f"{name}/nodes.txt"
        pandas_s, pandas_gib = measured("-c", f"import pandas; pandas.read_csv({jobs!r}, sep='|')")
        report = ("cluster", "report", "--jobs", jobs, "--nodes", nodes, "--report", f"{name}/report.html")
        report_s, report_gib = measured("-m", "gpucast", *report)
        print(f"{count:,} jobs, {Path(jobs).stat().st_size / 2**20:,.0f} MiB")
    print(f"pandas.read_csv  {pandas_s:5.1f} s  {pandas_gib:.2f} GiB")
    print(f"cluster report   {report_s:5.1f} s  {report_gib:.2f} GiB  {report_s / pandas_s:.1f} times")
    if report_s > MOST_RATIO * pandas_s or report_gib > MOST_GIB:
        sys.exit(f"The limits are {MOST_RATIO} times as long, and {MOST_GIB} GiB.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
