"""The report's figures, on clusters small enough to work out by hand."""

import json
import re
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import gpucast
from gpucast._cluster_api import cluster_from
from gpucast_models.loading import load_predictor
from gpucast_planner.cluster.usage import job_usage
from gpucast_service.app import create_app

EXAMPLES = Path(__file__).parents[2] / "examples"
MADE_UP = {
    "jobs": EXAMPLES / "made-up-jobs.txt",
    "nodes": EXAMPLES / "made-up-nodes.txt",
    "metrics": EXAMPLES / "made-up-dcgm.prom.gz",
}
MONDAY_S, HOUR_S = 1_777_852_800, 3600  # 4 May 2026
PRICES = {"h100-sxm": 2}
NODES = b"node,gpu,gpus\nn[1-2],h100-sxm,4\n"


def jobs(*rows, as_time=lambda seconds: seconds):
    """Each is its hours of submission, start and end, then GPUs, node and state."""
    lines = (
        [
            number,
            f"u{number}",
            *(as_time(round(MONDAY_S + HOUR_S * it)) for it in row[:3]),
            *row[3:],
            "h100-sxm",
        ]
        for number, row in enumerate(rows, 1)
    )
    return "\n".join(
        ["job,user,submit,start,end,gpus,node_list,state,gpu", *(",".join(map(str, it)) for it in lines)]
    ).encode()


def dcgm(readings, hours=range(10), labels=""):
    """``readings(gpu, hour)`` gives the utilisation and GiB of one of n1's four GPUs, every five minutes."""
    lines = []
    for at in (hour + (step + 0.5) / 12 for hour in hours for step in range(12)):
        for gpu in range(4):
            busy, gib = readings(gpu, at)
            own = f'{{gpu="{gpu}",Hostname="n1",modelName="NVIDIA H100 80GB HBM3"{labels and labels(gpu)}}}'
            for name, value in (("GPU_UTIL", busy), ("FB_USED", 1024 * gib), ("POWER_USAGE", 100 + 5 * busy)):
                lines.append(f"DCGM_FI_DEV_{name}{own} {value} {1000 * (MONDAY_S + HOUR_S * at):.0f}")
    return "\n".join(lines).encode()


def gpus_wasted(report):
    """The mean number of GPUs under each kind that has any."""
    return {
        it["kind"]: it["gpu_hours_per_month"] / 730 for it in report["waste"] if it["gpu_hours_per_month"]
    }


def codes(report):
    return {notice["code"] for notice in report["notices"]}


def test_hours_dollars_weeks_and_waits():
    history = jobs(
        (0, 0, 10, 4, "n1", "completed"),
        (160, 162, 172, 1, "n2", "failed"),
        (100, 106, 365, 1, "n1", "timeout"),
    )
    report = gpucast.cluster_report(jobs=history, nodes=NODES, prices=PRICES)
    assert (report["gpu_hours"], report["usd"], report["usd_per_month"]) == approx((309, 618, 1236))
    assert report["kwh"] == approx(309 * 0.7 * 2 / 3)
    weeks = [(it["name"], it["jobs"], it["gpu_hours"]) for it in report["by_week"]]
    assert weeks == [("2026-05-04", 3, 40 + 6 + 62), ("2026-05-11", 0, 4 + 168), ("2026-05-18", 0, 29)]
    assert [(it["gpus"], it["jobs"], it["median_s"]) for it in report["waits"]] == [
        ("1", 2, 4 * HOUR_S),
        ("3-4", 1, 0),
    ]
    assert report["inventory"][0]["allocated_share"] == approx(309 / 8 / 365)
    assert [(it["kind"], it["usd_per_month"]) for it in report["waste"][:2]] == [
        ("time_limits", approx(1036)),
        ("failures", approx(40)),
    ]
    assert {it["kind"] for it in report["waste"] if it["gpu_hours_per_month"] is None} == {
        "idle",
        "oversized",
    }
    assert sum("dcgm-exporter" in sentence for sentence in report["cannot_show"]) == 2


def test_a_gpu_with_no_price_is_in_no_dollars():
    report = gpucast.cluster_report(jobs=jobs((0, 0, 10, 4, "n1", "failed")), prices={"l4": 1})
    assert (report["gpu_hours"], report["usd"], report["waste_usd_per_month"]) == (40, None, None)
    assert "no_price" in codes(report)


def half_idle(gpu, hour):
    return (95, 70) if gpu == 3 else (0, 0)


def test_idle_is_what_was_allocated_and_not_what_was_free():
    report = gpucast.cluster_report(
        jobs=jobs((0, 0, 10, 3, "n1", "completed")), metrics=dcgm(half_idle), prices=PRICES
    )
    assert gpus_wasted(report) == approx({"idle": 2})
    assert report["waste_usd_per_month"] == approx(2 * 2 * 730)
    assert report["kwh"] == approx(10 * (575 + 100 + 100) / 1000)
    assert report["measured"][0]["kwh"] == approx(10 * (575 + 300) / 1000)


def test_the_idle_hours_of_a_lost_job_are_counted_once():
    report = gpucast.cluster_report(jobs=jobs((0, 0, 10, 3, "n1", "failed")), metrics=dcgm(half_idle))
    assert gpus_wasted(report) == approx({"failures": 3})


def test_short_pauses_and_gaps_are_not_idleness():
    def pausing(gpu, hour):
        return 0 if int(hour * 12) % 3 == 0 else 100, 70

    report = gpucast.cluster_report(
        jobs=jobs((0, 0, 10, 4, "n1", "completed")), metrics=dcgm(pausing, [0, 1, 8, 9])
    )
    assert gpus_wasted(report) == {}
    assert "metrics_gap" in codes(report)


@pytest.mark.parametrize(
    ("busy", "gib", "gpus", "fits"),
    [(8, 15, 1, True), (8, 75, 1, False), (90, 5, 1, False), (8, 15, 2, False)],
)
def test_light_work_on_one_gpu_would_fit_a_slice(busy, gib, gpus, fits):
    metrics = dcgm(lambda gpu, hour: (busy, gib) if gpu < gpus else (0, 0))
    report = gpucast.cluster_report(
        jobs=jobs((0, 0, 10, gpus, "n1", "completed")), metrics=metrics, prices=PRICES
    )
    assert gpus_wasted(report) == approx({"oversized": 1} if fits else {})
    if fits:  # A quarter of the card, on which the busy 8% takes four times as long.
        assert "h100-sxm-mig-2g.20gb" in report["waste"][0]["finding"]
        assert report["waste_usd_per_month"] == approx(2 * 730 * (1 - 1.24 / 4), rel=0.01)


def test_a_history_in_local_time_is_lined_up_with_the_metrics():
    def working(gpu, hour):
        return (90, 70) if 2 < hour < 4 or 7 < hour < 8 else (0, 0)

    rows = [(start, start, end, 4, "n1", "completed") for start, end in ((2, 4), (7, 8))]
    history = jobs(*rows, as_time=lambda seconds: np.datetime64(seconds - 5 * HOUR_S, "s"))
    report = gpucast.cluster_report(jobs=history, metrics=dcgm(working))
    assert gpus_wasted(report) == {}
    assert any("UTC-5" in text for text in report["warnings"])
    usage = job_usage(cluster_from(jobs=history, metrics=dcgm(working)))
    assert usage[["utilisation", "peak_memory_mib", "power_w"]].to_numpy() == approx(
        np.array([[0.9, 71_680, 550]] * 2)
    )


def test_pods_that_the_exporter_names_are_allocated_and_its_own_pod_is_not():
    def labels(gpu):
        return ',pod="nvidia-dcgm-exporter-x"' + ',exported_namespace="team",exported_pod="notebook"' * (
            gpu == 0
        )

    report = gpucast.cluster_report(metrics=dcgm(lambda *_: (0, 0), labels=labels))
    assert (gpus_wasted(report), report["gpus"]) == (approx({"idle": 1}), 4)


def test_gpus_are_stranded_only_while_a_job_waits_that_they_would_hold():
    small = [(0, 0, 10, 2, node, "completed") for node in ("n1", "n2")]
    waits = gpucast.cluster_report(jobs=jobs(*small, (5, 10, 20, 4, "n1", "completed")), nodes=NODES)
    assert gpus_wasted(waits) == approx({"fragmentation": 4 * 5 / 20}, rel=1e-3)
    crowded = jobs(*small, (0, 0, 10, 1, "n1", "completed"), (5, 10, 20, 4, "n1", "completed"))
    assert gpus_wasted(gpucast.cluster_report(jobs=crowded, nodes=NODES)) == {}


def test_a_draining_node_is_down_but_its_running_jobs_are_no_waste():
    nodes = (
        b"NodeName=n1 Gres=gpu:h100:8 State=MIXED+DRAIN CfgTRES=gres/gpu=8 AllocTRES=gres/gpu=3 "
        b"Reason=u1 broke it"
    )
    report = gpucast.cluster_report(nodes=nodes, hide_names=True)
    assert (report["down_gpus"], gpus_wasted(report)) == (8, {"down": 5})
    assert report["down"][0]["reason"] == "mixed+drain"


def test_jobs_that_began_before_the_export_do_not_thin_its_months():
    rows = [(-1000, 24), *((hour, hour + 1) for hour in range(-1, 24))]
    lines = (
        f"{at}|{MONDAY_S + start * HOUR_S}|{MONDAY_S + end * HOUR_S}|gres/gpu:h100=1"
        for at, (start, end) in enumerate(rows)
    )
    report = gpucast.cluster_report(
        jobs="\n".join(["JobID|Start|End|AllocTRES", *lines]).encode(), prices=PRICES
    )
    assert (report["gpu_hours"], report["usd_per_month"]) == approx((1049, 2 * 2 * 730))


def test_every_grouping_adds_up_and_waste_is_within_what_there_is():
    report = gpucast.cluster_report(**MADE_UP)
    for table in ("by_gpu", "by_queue", "by_account", "by_user", "by_week"):
        for total in ("gpu_hours", "usd", "kwh"):
            assert sum(row[total] or 0 for row in report[table]) == approx(report[total])
    assert len(gpus_wasted(report)) == 7
    assert report["waste_usd_per_month"] < report["usd_per_month"]


def test_hidden_names_are_nowhere(cli, tmp_path):
    run = cli("cluster", "report", "--jobs", MADE_UP["jobs"], "--hide-names", "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "account-1" in run.out
    assert not re.search(
        r"user\d|made-up-", run.out + run.err + page + str(gpucast.cluster_report(**MADE_UP, hide_names=True))
    )
    assert page.count('<img src="data:image/svg+xml') == 4


def test_the_command_python_and_the_service_agree(cli):
    options = [part for name, path in MADE_UP.items() for part in (f"--{name}", path)]
    (printed,) = cli("cluster", "report", *options, "--json").json_lines
    body = {name: MADE_UP[name].read_text() for name in ("jobs", "nodes")}
    body["metrics"] = [{"base64": b64encode(MADE_UP["metrics"].read_bytes()).decode()}]
    client = create_app(load_predictor(None)).test_client()
    assert printed == gpucast.cluster_report(**MADE_UP) == client.post("/v1/cluster/report", json=body).json


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prometheus": "http://127.0.0.1:1"}, "prometheus"),
        ({"jobs": str(MADE_UP["jobs"])}, "jobs"),
        ({"jobs": {"path": str(MADE_UP["jobs"])}}, "jobs"),
        ({"nodes": NODES.decode(), "prices": str(MADE_UP["jobs"])}, "prices"),
        ({"nodes": NODES.decode(), "timezone": "../UTC"}, "timezone"),
        ({}, "jobs"),
    ],
)
def test_the_service_takes_contents_and_no_path_or_address(body, field):
    response = create_app(load_predictor(None)).test_client().post("/v1/cluster/report", json=body)
    assert (response.status_code, response.json["error"]["field"]) == (400, field)


def test_the_command_says_how_to_export_and_keeps_its_inputs(cli, tmp_path):
    assert "sacct -a -X -D -P" in cli("cluster", "report").err
    assert "kubectl get nodes -o json" in cli("cluster", "exports").out
    (tmp_path / "n.csv").write_bytes(NODES)
    run = cli("cluster", "report", "--nodes", tmp_path / "n.csv", "--report", tmp_path / "n.csv", "--json")
    assert (json.loads(run.out)["error"]["field"], (tmp_path / "n.csv").read_bytes()) == ("report", NODES)
