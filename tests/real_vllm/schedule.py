"""Replay traces through vLLM's own scheduler and cache manager, with a made-up clock. It runs beside vLLM.

``python schedule.py MODEL_FOLDER CASES OUT`` writes each request's first token, end and preemptions.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="CRITICAL")

import torch
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, LONGEST = 16, 32768


def scheduler_for(model, rules, windows):
    limits = SchedulerConfig(
        max_num_seqs=rules["max_batch"],
        max_num_batched_tokens=rules["step_tokens"],
        max_model_len=LONGEST,
        is_encoder_decoder=False,
        async_scheduling=False,
    )
    config = VllmConfig(
        model_config=model, scheduler_config=limits, cache_config=CacheConfig(block_size=BLOCK)
    )
    # vLLM keeps one block back, to stand for none.
    config.cache_config.num_gpu_blocks = blocks = rules["cache_blocks"] + 1
    spec = kv.AttentionSpec(block_size=BLOCK, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
    managers = [
        kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params()),
        *(kv.ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(size)) for size in windows),
    ]
    cache = kv.KVCacheConfig(
        num_blocks=blocks,
        kv_cache_tensors=[],
        kv_cache_groups=[
            kv.KVCacheGroup.from_layers({f"layer{at}": kv.KVCacheLayerConfig(manager, spec)})
            for at, manager in enumerate(managers)
        ],
        prefix_cache_retention_interval=config.cache_config.prefix_cache_retention_interval,
        hash_block_size=BLOCK,
        cache_hit_alignment_tokens=BLOCK,
    )
    return Scheduler(config, cache, StructuredOutputManager(config), block_size=BLOCK)


def tokens_of(case, number):
    """A request's prompt and output. Each node of its path has a token of its own, and so has the rest."""
    length, node = case["input_tokens"][number] + case["output_tokens"][number], case["leaves"][number]
    tokens = [len(case["parents"]) + number] * length
    while node >= 0:
        end = min(case["end_tokens"][node], length)
        tokens[:end] = [node] * end
        node = case["parents"][node]
    return tokens


def replay(scheduler, case):
    arrival_s, (step_s, token_s, prefill_read_s, decode_read_s) = case["arrival_s"], case["costs"]
    hasher = get_request_block_hasher(BLOCK, sha256)
    requests, texts, first_s, last_s, decoding, now_s = [], [], {}, {}, set(), 0.0
    while len(requests) < len(arrival_s) or scheduler.has_unfinished_requests():
        if not scheduler.has_unfinished_requests():
            now_s = max(now_s, arrival_s[len(requests)])
        while (number := len(requests)) < len(arrival_s) and arrival_s[number] <= now_s:
            texts.append(tokens_of(case, number))
            sampling = SamplingParams(max_tokens=case["output_tokens"][number], ignore_eos=True)
            prompt = texts[number][: case["input_tokens"][number]]
            requests.append(Request(str(number), prompt, sampling, None, block_hasher=hasher))
            scheduler.add_request(requests[number])
        step = scheduler.schedule()
        work = {int(name): count for name, count in step.num_scheduled_tokens.items()}
        now_s += step_s + token_s * sum(work.values())
        for number, count in work.items():
            context = requests[number].num_computed_tokens
            now_s += (
                decode_read_s * context
                if number in decoding
                else prefill_read_s * count * (context - count / 2)
            )
        decoding = {
            number for number in work if requests[number].num_computed_tokens >= requests[number].num_tokens
        }
        for number in decoding:
            first_s.setdefault(number, now_s)
            last_s[number] = now_s
        sampled = [
            [texts[number][requests[number].num_tokens]] if number in decoding else [] for number in work
        ]
        output = ModelRunnerOutput(req_ids=[*step.num_scheduled_tokens], sampled_token_ids=sampled)
        scheduler.update_from_output(step, output)
    return [(first_s[at], last_s[at], request.num_preemptions) for at, request in enumerate(requests)]


if __name__ == "__main__":
    folder, cases, out = sys.argv[1:]
    # The CPU's platform would change the settings to suit its own kernels.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    init_none_hash(sha256)
    model = ModelConfig(model=folder, skip_tokenizer_init=True, max_model_len=LONGEST, dtype="bfloat16")
    served = [
        replay(scheduler_for(model, case["rules"], case["windows"]), case)
        for case in json.loads(Path(cases).read_text())
    ]
    Path(out).write_text(json.dumps(served))
