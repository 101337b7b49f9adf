"""Published LLM training benchmarks, as queries with their readings."""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpucast_data.importers.source import csv_files, gpu_name, plain_bytes
from gpucast_data.io.formatting import GIB
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.runs import Run

_FRAMEWORKS = {
    "llm-foundry": "fsdp",
    "megatron-bridge": "megatron",
    "torchtitan": "torchtitan",
    "ultrascale": "nanotron",
}
_VIRTUAL_STAGES = re.compile(r"virtual stages (\d+)")
# llm-foundry's A100 nodes share 1,600 Gbit/s among eight GPUs.
_FOUNDRY_A100_GBPS = 200
_NANOTRON_TIES_BELOW_FFN = 10_000


@dataclass(frozen=True)
class TrainingRun:
    source: str
    model: str
    run: Run


def load_training_runs(paths: Sequence[Path]) -> list[TrainingRun]:
    return read_runs([root for path in paths for root in (path, path / "training")], "training.csv", _run)


def read_runs(
    folders: Sequence[Path], name: str, run_of: Callable[[Mapping[str, str], str], TrainingRun]
) -> list[TrainingRun]:
    """The runs in the first table of that name that the folders hold."""
    path = next((path for folder in folders for path in csv_files(folder, name)), None)
    if path is None:
        return []
    try:
        rows = csv.DictReader(plain_bytes(path).decode("utf-8-sig").splitlines())
        return [run_of(row, f"{path.name}, line {line}") for line, row in enumerate(rows, start=2)]
    except (KeyError, TypeError, ValueError) as error:
        message = f"{path} cannot be read as a table of training runs ({type(error).__name__}: {error})."
        raise InputError("data", message, "unreadable_file") from error


def _run(row: Mapping[str, str], place: str) -> TrainingRun:
    source = row["source"]
    sizes = ("gpus", "tp", "pp", "cp", "ep", "seq_len", "global_batch")
    query: dict[str, object] = {
        "op": "llm_training",
        "model": _config(row) if row["layers"] else row["model"],
        "gpu": gpu_name(row["gpu"]),
        **{name: int(float(row[name])) for name in sizes},
        "micro_batch": int(float(row["micro_batch"] or 1)),
        # Megatron's recipes do not report it, and share out the optimizer state by default.
        "zero": int(float(row["zero_stage"] or 1)),
        "recompute": row["activation_checkpointing"] or "none",
        "dtype": row["dtype"],
        "framework": _FRAMEWORKS[source],
    }
    if source == "torchtitan" and not row["micro_batch"]:
        # By default it cut a replica's batch into one micro batch for each stage.
        query["micro_batch"] = int(float(row["global_batch"]) / (float(row["dp"]) * float(row["pp"])))
    if (stages := _VIRTUAL_STAGES.search(row["note"])) and query["pp"] != 1:
        query["virtual_stages"] = int(stages[1])
    if source == "llm-foundry" and row["gpu"].startswith("a100"):
        query["network_gbps"] = _FOUNDRY_A100_GBPS
    readings = {"runtime_ms": 1e3 * float(row["step_time_s"])}
    if row["peak_memory_gib"]:
        readings["memory_bytes"] = GIB * float(row["peak_memory_gib"])
    return TrainingRun(source, row["model"], Run(query, readings, place))


def _config(row: Mapping[str, str]) -> dict[str, object]:
    """The config of a model that the table gives only the shape of."""
    layers, hidden, heads, ffn, vocab = (
        int(float(row[name])) for name in ("layers", "hidden", "heads", "ffn", "vocab")
    )
    if row["model"].startswith("mpt"):
        shape = {"model_type": "gpt2", "max_position_embeddings": int(float(row["seq_len"]))}
    else:
        shape = {"model_type": "llama", "tie_word_embeddings": ffn < _NANOTRON_TIES_BELOW_FFN}
    return shape | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
    }
