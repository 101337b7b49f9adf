"""Takes ``vllm serve`` commands as far as they go without a GPU: ``python start.py CASES ANSWERS``.

CASES has the cache's bytes by command, or 0 for no layers. An answer has vLLM's ``refusal``, or the
settings that it came to.
"""

import copy
import json
import shlex
import sys
import traceback
from pathlib import Path

import without_gpu  # isort: skip
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

PARSER = make_arg_parser(FlexibleArgumentParser())


def configured(command):
    """A folder with only a config has no tokenizer, and no processor for images."""
    command = command.replace("NODE_RANK", "0").replace("FIRST_NODE", "127.0.0.1")
    arguments = PARSER.parse_args(
        [*shlex.split(command)[2:], "--skip-tokenizer-init", "--language-model-only"]
    )
    arguments = copy.deepcopy(arguments)  # vLLM fills in the parser's own default objects.
    arguments.model = arguments.model_tag
    validate_parsed_serve_args(arguments)
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def cache_layers(config, stage):
    """Builds a stage's layers, each of which checks its own sizes."""
    split = config.parallel_config
    without_gpu.join(split.tensor_parallel_size, split.pipeline_parallel_size, stage)
    config.compilation_config.static_forward_context.clear()
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        initialize_model(config)
    current_platform.update_block_size_for_backend(config)
    if size := planning.resolve_mamba_block_size(config, [get_kv_cache_layer_configs(config)]):
        config.cache_config.mamba_block_size = size
    return get_kv_cache_layer_configs(config)


def started(command, cache_bytes):
    config = configured(command)
    scheduler, split = config.scheduler_config, config.parallel_config
    with set_current_vllm_config(config):
        stages = [cache_layers(config, stage) for stage in range(split.pipeline_parallel_size)]
        layouts = [
            layout.name for layout in get_supported_kv_cache_layouts(get_current_attn_backends(config))
        ]
        resolve_kv_cache_layout(config, [layouts], [layer for layers in stages for layer in layers.values()])
        groups = planning.get_global_kv_cache_groups(config, stages)
        cache, _ = planning.plan_kv_cache(config, stages, [cache_bytes] * len(stages), groups)
    config.compilation_config.resolve_cudagraph_mode_and_sizes(
        AttentionCGSupport.ALWAYS, None, kv_cache_config=cache, max_num_reqs=scheduler.max_num_seqs
    )
    return {
        "tp": split.tensor_parallel_size,
        "pp": split.pipeline_parallel_size,
        "dp": split.data_parallel_size,
        "ep": split.tensor_parallel_size * split.data_parallel_size if split.enable_expert_parallel else 1,
        "max_batched_tokens": scheduler.max_num_batched_tokens,
        "max_batch": scheduler.max_num_seqs,
        "share": config.cache_config.resolved_gpu_memory_utilization,
    }


def spread(command):
    """Only the settings of a server on many nodes: its layers need libraries that are built for a GPU."""
    config = configured(command)
    split, drafter, transfer = config.parallel_config, config.speculative_config, config.kv_transfer_config
    return {
        "tp": split.tensor_parallel_size,
        "dp": split.data_parallel_size,
        "ep": split.tensor_parallel_size * split.data_parallel_size if split.enable_expert_parallel else 1,
        "gpus_on_a_node": split.data_parallel_size_local * split.world_size // split.nnodes_within_dp,
        "all_to_all": split.all2all_backend,
        "spare_experts": split.eplb_config.num_redundant_experts if split.enable_eplb else None,
        "drafts": drafter and [drafter.method, drafter.num_speculative_tokens],
        "role": transfer and transfer.kv_role,
    }


def answer(command, cache_bytes):
    try:
        return started(command, cache_bytes) if cache_bytes else spread(command)
    except (Exception, SystemExit):
        return {"refusal": traceback.format_exc()}


if __name__ == "__main__":
    cases, answers = map(Path, sys.argv[1:])
    asked = json.loads(cases.read_text())
    answers.write_text(json.dumps({command: answer(command, size) for command, size in asked.items()}))
