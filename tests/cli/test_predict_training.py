import json
import re
import shlex
from pathlib import Path

import gpucast
from gpucast_data.llm.configs.config import table
from gpucast_models.workloads.registry import OPS

DOCS = Path(__file__).parents[2] / "docs"
CONFIG = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}


def test_a_config_file_gets_the_same_answer_as_python(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    run = cli("predict", "training", tmp_path, "--gpu", "h100-sxm", "--gpus", 8, "--seq-len", 1024, "--json")
    query = {"op": "llm_training", "model": CONFIG, "gpu": "h100-sxm", "gpus": 8, "seq_len": 1024}
    assert run.json_lines == [gpucast.predict(query) | {"model": str(tmp_path)}]


def test_the_command_takes_fine_tunings_fields(cli):
    fields = {"gpu": "l4", "gpus": 1, "seq_len": 512, "lora_rank": 8, "dtype": "nf4", "dataset_size": 99}
    fields |= {"lora_targets": "q_proj,v_proj", "optimizer": "paged_adamw_8bit", "epochs": 2}
    flags = [word for name, value in fields.items() for word in (f"--{name}", value)]
    run = cli("predict", "training", "Qwen3-8B", *flags, "--fused-loss", "--mixed-precision", "--json")
    query = {"op": "llm_training", "model": "Qwen3-8B", "fused_loss": True, "mixed_precision": True}
    assert run.json_lines == [gpucast.predict(query | fields)]


def test_a_plan_that_does_not_fit_says_what_would(cli):
    run = cli("predict", "training", "Qwen3-8B", "--gpu", "h100-sxm", "--gpus", 16, "--seq-len", 1024)
    assert re.search(r"fits in memory +NO", run.out)
    assert "It would fit with zero 1." in run.err


def test_the_manuals_examples_run(cli):
    text = (DOCS / "llm-training.md").read_text(encoding="utf-8").replace("\\\n", "")
    runs = [cli(*shlex.split(line)) for line in re.findall(r"^gpucast (predict .*)", text, re.MULTILINE)]
    assert {run.status for run in runs} == {0}
    assert all(word in runs[0].out for word in ("MFU", "optimizer", "GPU-hours", "dollars", "Assumed"))


def test_the_manual_has_every_field_and_family():
    for page, names in (
        ("llm-training.md", OPS.fields("llm_training")),
        ("llm-models.md", table("families")),
    ):
        text = (DOCS / page).read_text(encoding="utf-8")
        assert [name for name in names if f"`{name}`" not in text and not name.endswith("_text")] == []
