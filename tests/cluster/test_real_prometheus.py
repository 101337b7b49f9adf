"""A real Prometheus on the loopback serves DCGM's metrics, and those that vLLM's own logger wrote."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import gpucast
from benchmarks.made_up_vllm import MODEL, deployment_on, served_requests

pytestmark = pytest.mark.slow

START_S, DAY_S = 1_700_000_100, 86_400
END_S = START_S + 2 * DAY_S
RESTART_S, GAP_S = 120, range(631, 780)
GPU = 'gpu="0",Hostname="n1",modelName="NVIDIA H100 80GB HBM3",exported_namespace="chat",exported_pod="v-0"'


def dcgm_lines():
    """Two days are 11,520 points, which is more than a query may have. Noon to 18:00 is never seen."""
    for second in range(0, 2 * DAY_S, 15):
        if not 12 <= (hour := second % DAY_S // 3600) < 18:
            busy = 80 * (hour >= 6)
            for name, value in (("GPU_UTIL", busy), ("POWER_USAGE", 100 + 5 * busy), ("FB_USED", 70_000)):
                yield f"DCGM_FI_DEV_{name}{{{GPU}}} {value} {START_S + second}\n"


@pytest.fixture(scope="module")
def served():
    deployment = deployment_on()
    return served_requests(deployment, (1, 4, 2), 1.15), deployment.memory.cache_tokens(1)


@pytest.fixture(scope="module")
def vllm_pages(program, served, tmp_path_factory):
    """By the second of their scrape. The server restarts once, and for a while it is not scraped."""
    asked, answered = (tmp_path_factory.mktemp("vllm") / "file.json" for _ in range(2))
    given = {"model": MODEL, "requests": served[0].to_dict("records"), "cache_tokens": served[1]}
    scrapes_s = [second for second in range(0, 901, 30) if second not in GAP_S]
    asked.write_text(json.dumps(given | {"scrapes_s": scrapes_s, "restart_s": RESTART_S}))
    script = Path(__file__).with_name("vllm_logger.py")
    subprocess.run([program("with-vllm"), sys.executable, script, asked, answered], check=True)
    return {int(second): page for second, page in json.loads(answered.read_text()).items()}


@pytest.fixture(scope="module")
def prometheus(program, vllm_pages, tmp_path_factory):
    """Its address, and a file with each query that it ran. It scrapes nothing, and refuses large queries."""
    folder = tmp_path_factory.mktemp("prometheus")
    target = '{instance="v-0:8000",namespace="chat",pod="v-0",'
    vllm = (
        f"{line.replace('{', target, 1)} {END_S - 900 + second}\n"
        for second, page in vllm_pages.items()
        for line in page.splitlines()
        if line.startswith("vllm:")
    )
    (folder / "history").write_text("".join([*dcgm_lines(), *vllm, "# EOF\n"]))
    load = ["tsdb", "create-blocks-from", "--max-block-duration=200h", "openmetrics", "history", "data"]
    subprocess.run([program("promtool"), *load], cwd=folder, check=True, capture_output=True)
    (folder / "prometheus.yml").write_text("global: {query_log_file: queries}\n")
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
        "--storage.tsdb.retention.time=100y",
        "--query.max-samples=4000",
    ]
    with subprocess.Popen(
        [program("prometheus"), *flags], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            log = ""
            while "ready to receive" not in log or not (port := re.search(r"127\.0\.0\.1:([1-9]\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield f"http://127.0.0.1:{port[1]}", folder / "queries"
        finally:
            process.kill()


def test_a_long_range_is_paged_and_its_gaps_count_for_nothing(prometheus):
    address, queries = prometheus
    report = gpucast.cluster_report(prometheus=address, until=str(END_S), days=3, prices={"h100-sxm": 2})
    (measured,) = report["measured"]
    # Each day has six idle hours at 100 W, and twelve busy ones at 500 W.
    assert measured["kwh"] == approx(2 * (6 * 0.1 + 12 * 0.5), rel=0.003)
    assert measured["utilisation"] == approx(0.8 * 12 / 18, rel=0.003)
    (idle,) = (it for it in report["waste"] if it["kind"] == "idle")
    assert idle["usd_per_month"] == approx(2 * 730 / 3, rel=0.01)
    asked = [json.loads(line) for line in queries.read_text().splitlines()]
    pages = [it for it in asked if it["params"]["query"] == "avg_over_time(DCGM_FI_DEV_GPU_UTIL[15s])"]
    assert sum("error" not in it for it in pages) > 2 and any("error" in it for it in pages)


def test_a_time_with_no_metrics_is_named(prometheus):
    with pytest.raises(gpucast.InputError, match=r"has no vllm:num_requests_running from 2020"):
        gpucast.cluster_serving(prometheus=prometheus[0], until="2020-06-01", days=1)


def test_vllms_own_metrics_give_its_traffic_and_servers(prometheus, served, vllm_pages):
    options = {"ttft_ms": 1000, "tpot_ms": 25, "prices": {"h100-sxm": 2}}
    (found,) = gpucast.cluster_serving(prometheus=prometheus[0], until=str(END_S), **options)["deployments"]
    ended, traffic = served[0][served[0].end_s <= 900], found["traffic"]
    assert (traffic["requests"], traffic["restarts"]) == (len(ended), 1)
    assert traffic["rate_rps"] == approx(len(ended) / 900, rel=0.01) and traffic["seen_share"] < 0.85
    assert traffic["input_tokens"] == approx(ended.inputs.mean())
    assert traffic["prefix_cache_hit_rate"] == approx(ended.hits.sum() / ended.inputs.sum())
    assert traffic["tpot_ms"] == approx(
        1000 * (ended.end_s - ended.first_s).sum() / (ended.outputs - 1).sum()
    )
    assert traffic["input_length_cv"] == approx(0.7, abs=0.06)
    assert (found["model"], found["gpu"], found["gpus_per_replica"]) == (MODEL, "h100-sxm", 1)
    assert found["calibration"]["slowdown"] == approx(1.15, rel=0.06)
    assert found["headroom"]["value"] > 0 and found["cheapest"]["usd_per_hour"] == 2

    # As `gpucast cluster exports` has them saved.
    saved = "".join(re.sub("\n", f" {START_S + at}000\n", page) for at, page in vllm_pages.items())
    (from_file,) = gpucast.cluster_serving(metrics=saved.encode())["deployments"]
    for name in ("requests", "rate_rps", "output_tokens", "ttft_ms", "restarts"):
        assert from_file["traffic"][name] == approx(traffic[name], rel=0.01)
