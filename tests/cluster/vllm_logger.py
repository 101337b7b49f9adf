"""Runs under ``with-vllm``: tells vLLM's own Prometheus logger of some requests, and saves each scrape."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_TARGET_DEVICE="cpu")

from prometheus_client import generate_latest
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.engine import FinishReason
from vllm.v1.metrics import stats
from vllm.v1.metrics.loggers import PrometheusStatLogger


def started_logger(asked):
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        served_model_name=asked["model"], max_model_len=131_072, is_diffusion=False
    )
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 16, asked["cache_tokens"] // 16
    logger = PrometheusStatLogger(config)
    logger.log_engine_initialized()
    return logger


def log(logger, request):
    """All of a request is told when it ends, token by token."""
    arrival_s, first_s, end_s = (request[name] for name in ("arrival_s", "first_s", "end_s"))
    inputs, outputs, hits = (request[name] for name in ("inputs", "outputs", "hits"))
    step, scheduler, prefill = stats.IterationStats(), stats.SchedulerStats(), stats.PrefillStats()
    state = stats.RequestStateStats(arrival_time=arrival_s, queued_ts=arrival_s, scheduled_ts=arrival_s)
    prefill.set(inputs, hits, 0)
    scheduler.prefix_cache_stats.record(inputs, hits, preempted=False)
    token = SimpleNamespace(new_token_ids=[7], prefill_stats=prefill, watermarking=None, events=None)
    for place in range(outputs):
        step.iteration_timestamp = now_s = first_s + (end_s - first_s) * place / max(outputs - 1, 1)
        step.update_from_output(token, now_s, not place, state, None, None)
    step.update_from_finished_request(FinishReason.STOP, "", inputs, None, state, hits)
    logger.record(scheduler, step)


def main(asked_file, answer_file):
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    asked, pages = json.loads(Path(asked_file).read_text()), {}
    logger, waiting = started_logger(asked), sorted(asked["requests"], key=lambda it: -it["end_s"])
    for time_s in asked["scrapes_s"]:
        while waiting and waiting[-1]["end_s"] <= time_s:
            log(logger, waiting.pop())
        pages[time_s] = generate_latest().decode()
        if time_s == asked["restart_s"]:
            logger = started_logger(asked)
    Path(answer_file).write_text(json.dumps(pages))


if __name__ == "__main__":
    main(*sys.argv[1:])
