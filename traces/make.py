"""Trace the networks of the public data sets, so that training needs neither torch nor their libraries.

    python traces/make.py DATA_FOLDER SET...

The sets whose names start with timm need timm, and so an environment with a torchvision that matches
its torch. neusight and energaizer need transformers, and kernelbench, whose Python is run, einops.
Networks are chosen by a hash of their names, never by their error.
A set goes on from the traces that it has: delete its file to start again.
"""

import gc
import json
import lzma
import sys
import zlib
from pathlib import Path

import builders
import torch
from random_networks import random_network

from gpucast_data.importers import whole_jobs
from gpucast_data.importers.whole_jobs import load_clock_runs
from gpucast_data.schema.errors import InputError
from gpucast_data.workloads.torch import TracedStep
from gpucast_models.workloads.torch.library import FOLDER, keys_of
from gpucast_models.workloads.torch.tracing.as_on_gpu import Unfilled
from gpucast_models.workloads.torch.tracing.step import trace_module, users_code

COUNTS = {
    "timm_inference": 225,
    "timm_training": 40,
    "timm_compiled": 50,
    "timm_memory": 160,
    "mlp": 240,
    "cnn": 240,
}


def drawn(names, count):
    return sorted(set(names), key=lambda name: zlib.crc32(str(name).encode()))[:count]


def one_of(rows, column):
    """The rows of one network that have one drawn value in ``column``."""
    values = sorted(set(rows[column]))
    return rows[rows[column] == values[zlib.adler32(rows["model"].iloc[0].encode()) % len(values)]]


def timm_steps(paths, training):
    runs = whole_jobs.load_timm_runs(paths)
    runs = runs[runs["training"] == training]
    everywhere = runs.groupby(["model", "size"])["gpu"].transform("nunique") == runs["gpu"].nunique()
    runs = runs[everywhere]
    step = TracedStep(training=training, optimizer="sgd_momentum", autocast="fp16")
    for model in drawn(runs["model"], COUNTS["timm_training" if training else "timm_inference"]):
        rows = one_of(runs[runs["model"] == model], "size")
        for key, row in zip(keys_of(rows), rows.itertuples(), strict=True):
            yield key, step, builders.timm_network, (model, row.batch, row.size, training, not training)


def timm_compiled(paths):
    """Some of the networks of timm_inference, at the same sizes."""
    eager = {tuple(key.split()[:2]) for key, *_ in timm_steps(paths, training=False)}
    runs = whole_jobs.load_timm_runs(paths, compiled=True)
    runs = runs[[(row.model, str(row.size)) in eager for row in runs.itertuples()]]
    runs = runs[runs["model"].isin(drawn(runs["model"], COUNTS["timm_compiled"]))]
    step = TracedStep(autocast="fp16", compile=True)
    for key, row in zip(keys_of(runs), runs.itertuples(), strict=True):
        yield key, step, builders.timm_network, (row.model, row.batch, row.size, False, True)


def timm_memory(paths):
    runs = whole_jobs.load_timm_memory_runs(paths)
    for model in drawn(runs["model"], COUNTS["timm_memory"]):
        # Memory is close to linear in the batch, so another network teaches more than another batch.
        rows = one_of(runs[runs["model"] == model], "batch")
        step = TracedStep(training=True, optimizer="adam")
        yield keys_of(rows)[0], step, builders.timm_network, (model, int(rows["batch"].iloc[0]))


def synthetic(paths):
    runs = whole_jobs.load_synthetic_runs(paths)
    for family, rows in runs.groupby("family"):
        for at in drawn(rows.index, COUNTS[family]):
            yield str(at), TracedStep(training=True, optimizer="adam"), random_network, (rows.loc[at],)


def neusight(paths):
    runs = whole_jobs.load_neusight_runs(paths)
    for key, row in zip(keys_of(runs), runs.itertuples(), strict=True):
        config = json.loads((paths[0] / f"neusight/data/DLmodel_configs/{row.model}.json").read_text())
        step = TracedStep(training=row.training, optimizer="none")
        yield key, step, builders.neusight_network, (config, row.batch, row.size, row.training)


def energaizer(paths):
    runs = load_clock_runs(paths).runs
    for key, row in zip(keys_of(runs), runs.itertuples(), strict=True):
        yield key, TracedStep(), builders.energaizer_network, (row.model, row.dtype, row.batch, row.seq_len)


def kernelbench(paths, compiled):
    for name, source in builders.kernelbench_sources(paths).items():
        yield name, TracedStep(compile=compiled), builders.kernelbench_program, (source,)


def write_families(paths):
    """timm keeps near twins in one source file, so its files are the families that are held out."""
    import timm

    models = {*whole_jobs.load_timm_runs(paths)["model"], *whole_jobs.load_timm_memory_runs(paths)["model"]}
    files = {name: timm.model_entrypoint(name).__module__ for name in sorted(filter(timm.is_model, models))}
    families = {name: file.rpartition(".")[2] for name, file in files.items()}
    (FOLDER / "timm_families.json").write_text(json.dumps(families, separators=(",", ":")) + "\n")


SETS = {
    "timm_inference": lambda paths: timm_steps(paths, training=False),
    "timm_training": lambda paths: timm_steps(paths, training=True),
    "timm_compiled": timm_compiled,
    "timm_memory": timm_memory,
    "synthetic": synthetic,
    "neusight": neusight,
    "energaizer": energaizer,
    "kernelbench": lambda paths: kernelbench(paths, compiled=False),
    "kernelbench_compiled": lambda paths: kernelbench(paths, compiled=True),
}


def make(paths, name):
    """A network that cannot be built or traced is stored as the reason, so that it is counted."""
    path = FOLDER / f"{name}.json.xz"
    traces = json.loads(lzma.decompress(path.read_bytes())) if path.exists() else {}
    for key, step, build, arguments in SETS[name](paths):
        if not isinstance(traces.get(key), dict):
            try:
                with users_code("module", "The model could not be built"), torch.device("meta"), Unfilled():
                    module, inputs = build(*arguments)
                traces[key] = trace_module(module, inputs, step).to_json()
            except InputError as error:
                traces[key] = str(error)
            print(
                name, len(traces), key, traces[key] if isinstance(traces[key], str) else "", file=sys.stderr
            )
            if len(traces) % 40 == 0:
                save(traces, path, preset=0)
    save(traces, path, preset=6)


def save(traces, path, preset):
    path.write_bytes(lzma.compress(json.dumps(traces, separators=(",", ":")).encode(), preset=preset))


if __name__ == "__main__":
    gc.set_threshold(200_000)
    for name in sys.argv[2:]:
        make([Path(sys.argv[1])], name)
        if name.startswith("timm"):
            write_families([Path(sys.argv[1])])
