"""Job histories, in each form that they come in."""

import gzip
import json
import math
import random
import re
from datetime import UTC, datetime

import pytest

import gpucast
from gpucast import InputError
from gpucast._cluster_api import cluster_from
from gpucast_data.readers.cluster.exports import SACCT_FIELDS
from gpucast_data.readers.cluster.gres import gpus_by_type
from gpucast_data.readers.cluster.hostlists import expand_hosts, first_host

T0 = datetime(2026, 5, 14, 9, tzinfo=UTC).timestamp()
HEADER = "JobID|JobName|User|Account|Partition|State|Submit|Start|End|Timelimit|NodeList|AllocTRES|ReqTRES"
ROWS = """\
10|train|u1|lab|gpu|COMPLETED|T09:00:00|T09:10:00|T11:10:00|04:00:00|n[01-02]|cpu=8,gres/gpu:l40s=8,gres/gpu=8,node=2|cpu=8,gres/gpu=8,node=2
10.batch|batch||lab||COMPLETED|T09:10:00|T09:10:00|T11:10:00||n01|cpu=8,gres/gpu:l40s=4,gres/gpu=4,node=1|
10.extern|extern||lab||COMPLETED|T09:10:00|T09:10:00|T11:10:00||n[01-02]|cpu=8,gres/gpu=8,node=2|
11_0|sweep|u2|lab|gpu|TIMEOUT|T09:01:00|T09:01:00|T10:01:00|01:00:00|n03|cpu=1,gres/gpu=1,gres/gpumem=40G,node=1|cpu=1,gres/gpu=1,node=1
11_[1-9%2]|sweep|u2|lab|gpu|PENDING|T09:01:00|Unknown|Unknown|01:00:00|None assigned||cpu=1,gres/gpu=1,node=1
12+0|het|u3|ops|gpu|FAILED|T09:02:00|T09:03:00|T09:33:00|1-00:00:00|n03|cpu=1,gres/gpu:l40s=2,node=1|cpu=1,node=1
12+1|het|u3|ops|cpu|FAILED|T09:02:00|T09:03:00|T09:33:00|UNLIMITED|c1|cpu=64,node=1|cpu=64,node=1
13|again|u4|lab|gpu|REQUEUED|T09:03:00|T09:04:00|T09:34:00|30:00|n04|cpu=1,gres/gpu=4,node=1|cpu=1,gres/gpu=4,node=1
14|gone|u1|lab|gpu|CANCELLED by 1|T09:05:00|T09:20:00|T09:20:00|30:00|None assigned||cpu=1,gres/gpu=2,node=1
13|again|u4|lab|gpu|RUNNING|T09:34:00|T10:10:00|Unknown|02:00:00|n04|cpu=1,gres/gpu=4,node=1|cpu=1,gres/gpu=4,node=1
""".replace("|T0", "|2026-05-14T0").replace("|T1", "|2026-05-14T1")
SACCT = f"{HEADER}\n{ROWS}"
# job, state, GPUs, nodes, then minutes of waiting, of running and of the limit.
EXPECTED = [
    ("10", "completed", 8, 2, 10, 120, 240),
    ("11_0", "timeout", 1, 1, 0, 60, 60),
    ("11_[1-9%2]", "pending", 1, 1, None, None, 60),
    ("12+0", "failed", 2, 1, 1, 30, 1440),
    ("12+1", "failed", 0, 1, 1, 30, None),
    ("13", "requeued", 4, 1, 1, 30, 30),
    ("14", "cancelled", 2, 1, None, None, 30),
    ("13", "running", 4, 1, 36, None, 120),
]
TABLE = """job,user,submit,start,end,gpus,nodes,limit_s,state,gpu
a,u1,2026-05-14 09:00:00,2026-05-14 09:10:00,2026-05-14 11:10:00,8,1,14400,COMPLETED,H100
b,u2,2026-05-14 09:01:00,,,2,1,3600,pending,H100
"""
IN_TABLE = [("a", "completed", 8, 1, 10, 120, 240), ("b", "pending", 2, 1, None, None, 60)]


def history(text, **options):
    return cluster_from(jobs=text.encode() if isinstance(text, str) else text, **options).history


def summary(history):
    def minutes(*seconds):
        return (None if math.isnan(it) else round(it / 60) for it in seconds)

    return [
        (
            it.job,
            it.state,
            it.gpus,
            it.nodes,
            *minutes(it.start_s - it.submit_s, it.end_s - it.start_s, it.limit_s),
        )
        for it in history.jobs.itertuples()
    ]


def shuffled(text, seed):
    rows = [line.split("|") for line in text.splitlines()]
    order = random.Random(seed).sample(range(len(rows[0])), len(rows[0]))
    return "".join("|".join(row[at] for at in order) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        SACCT,
        ROWS,
        SACCT.replace("\n", "|\n"),
        SACCT.replace("|", "|#"),
        SACCT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(SACCT.encode()),
        f"$ sacct -P\n\n{SACCT}\n\n",
        SACCT.replace(HEADER, HEADER.lower()),
        SACCT + SACCT,
        "\n".join(";".join(f'"{cell}"' for cell in line.split("|")) for line in SACCT.splitlines()),
        *(shuffled(text, seed) for text in (SACCT, ROWS) for seed in range(3)),
    ],
    ids=lambda text: "",
)
def test_sacct_with_steps_arrays_requeues_and_jobs_that_have_not_ended(text):
    read = history(text)
    assert summary(read) == EXPECTED
    assert read.bad_rows == 0
    assert read.now_s == T0 + 130 * 60
    assert list(read.jobs.iloc[0][["user", "account", "queue", "name", "gpu"]]) == [
        "u1",
        "lab",
        "gpu",
        "train",
        "l40s",
    ]


def test_a_name_may_hold_bars_quotes_and_line_breaks():
    text = SACCT.replace("|train|", '|a|"b||c|').replace("|gone|", "|two\nlines|")
    read = history(text)
    assert summary(read) == EXPECTED
    assert list(read.jobs.name[[0, 6]]) == ['a|"b||c', "two lines"]


def test_bars_in_two_free_fields_go_to_the_right_one():
    row = f"1|a100|h100|{T0:.0f}|{T0:.0f}|{T0 + 60:.0f}|x|y|z|gres/gpu=1"
    read = history(f"JobID|Constraints|Submit|Start|End|JobName|AllocTRES\n{row}\n")
    assert list(read.jobs.name) == ["x|y|z"]


def test_with_no_header_the_fields_are_ours_or_stated():
    row = (
        f"7|u1|lab|gpu|high|COMPLETED|{T0:.0f}|{T0 + 60:.0f}|{T0 + 120:.0f}|{T0 + 720:.0f}|600|20:00|1|"
        "gres/gpu=2||9|n1|x"
    )
    assert summary(history(row)) == [("7", "completed", 2, 1, 2, 10, 20)]
    swapped = SACCT_FIELDS.replace("User,Account", "Account%20,User")
    assert list(history(row, sacct_format=swapped).jobs.user) == ["lab"]
    with pytest.raises(InputError, match="19 fields, and the rows have 18"):
        history(row, sacct_format=f"{swapped},Group")


@pytest.mark.parametrize("title", ["", "GPU jobs, May 2026\n\n", "$ sacct -nP | tee jobs.txt\n"])
@pytest.mark.parametrize(
    "spelling",
    [
        "%FT%T",
        "%d/%m/%Y %T",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M",
        "%a %b %d %T %Y",
        "%d-%b-%Y %T",
        "%FT%T%z",
    ],
)
def test_sacct_with_no_header_may_have_a_title_and_any_dates(title, spelling):
    def respelled(found):
        return datetime.fromisoformat(f"{found[0]}Z").strftime(spelling)

    read = history(title + re.sub(r"2026-05-14T[\d:]+", respelled, ROWS))
    assert (summary(read), read.bad_rows) == (EXPECTED, 0)
    assert read.jobs.line.min() == title.count("\n") + 1


def test_a_job_on_two_types_of_gpu_is_named():
    read = history(SACCT.replace("gres/gpu:l40s=8,", "gres/gpu:l4=2,gres/gpu:l40s=6,"))
    assert (read.jobs.gpu[0], read.jobs.gpus[0]) == ("l40s", 8)
    assert any("1 job held GPUs of several types" in notice for notice in read.notices)


def test_a_time_of_minus_one_is_never():
    assert summary(history(TABLE.replace(":00,,,", ":00,-1,-1,"))) == IN_TABLE


def test_a_job_is_forecast_though_its_outcome_cannot_be_read():
    text = TABLE + "c,u1,2026-05-14 11:20:00,2026-05-14 11:20:00,,8,1,14400,COMPLETED,H100\n"
    answer = gpucast.cluster_backtest(jobs=text.encode(), since="2026-05-14", each_job=True, hide_names=True)
    assert [row["job"] for row in answer["forecasts"]] == ["a", "b", "c"]
    assert (answer["scored_jobs"], history(text).bad_rows) == (1, 1)
    assert "<table" in answer._repr_html_()


def test_old_sacct_counts_gpus_in_gres():
    times = f"{T0:.0f}|{T0:.0f}|{T0 + 60:.0f}"
    text = (
        f"JobID|Submit|Start|End|NNodes|ReqGRES|AllocGRES|TimelimitRaw\n1|{times}|2|gpu:4|gpu:8|5\n"
        f"2|{times}|2|gpu:p100:3||5"
    )
    assert [(row[2], row[6]) for row in summary(history(text))] == [(8, 5), (6, 5)]


def sacct_json(number, state):
    def job(job_id, start_s, end_s, gpus, current, **more):
        gres = [{"type": "gres", "name": name, "count": gpus} for name in ("gpu", "gpu:l4")]
        tres = [
            {"type": "energy", "name": None, "count": None},
            {"type": "node", "name": "", "count": 1},
            *gres,
        ]
        return {
            "job_id": job_id,
            "time": {"submission": int(T0), "start": start_s, "end": end_s, "limit": number(90)},
            "state": {"current": state(current), "reason": "None"},
            "tres": {"allocated": tres if start_s else [], "requested": tres},
            "array": {"job_id": 0, "task_id": number(None)},
            "steps": [{"tres": {"allocated": tres}}],
        } | more

    jobs = [
        job(5, T0 + 60, T0 + 660, 2, "COMPLETED", array={"job_id": 4, "task_id": number(0)}),
        job(6, 0, 0, 4, "PENDING"),
        {"job_id": "damaged"},
        job(8, T0, 0, 1, "RUNNING", het={"job_id": 7, "job_offset": number(1)}),
    ]
    return json.dumps({"meta": {}, "errors": [], "jobs": jobs}, indent=2)


@pytest.mark.parametrize(
    ("number", "state"),
    [
        (lambda it: it, str),
        (lambda it: 0xFFFFFFFE if it is None else it, str),
        (lambda it: {"set": it is not None, "infinite": False, "number": it or 0}, str),
        (lambda it: {"set": it is not None, "infinite": False, "number": it or 0}, lambda it: [it]),
    ],
    ids=["22.05", "no value as a number", "23.02", "23.11"],
)
def test_sacct_json_of_each_release(number, state):
    read = history(sacct_json(number, state))
    assert summary(read) == [
        ("4_0", "completed", 2, 1, 1, 10, 90),
        ("6", "pending", 4, 1, None, None, 90),
        ("7+1", "running", 1, 1, 0, None, 90),
    ]
    assert set(read.jobs.gpu) == {"l4"}
    assert read.bad_rows == 1


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";").replace("2026-05-14", "14.05.2026"),
        TABLE.replace(",", "\t").replace("2026-05-14", "5/14/2026").replace("job\tuser", "Job ID\tUser"),
        TABLE.replace(",", "|").replace(":00|", ":00Z|"),
        "Our jobs in May\n\n" + TABLE.replace("\nb,", "\n,,,,,,,,,\nb,").replace("14400", '"14,400"'),
        TABLE.replace("limit_s", "limit").replace("14400", "4:00:00").replace("3600", "1:00:00"),
        f"job,submit,start,end,gpus,limit_min,state\na,{T0},{T0 + 600},{T0 + 7800},8,240,done\n"
        f"b,{T0 + 60},0,0,2,60,",
        "job,submit_time,wait_s,runtime_s,gpus,limit_h,state\n"
        f"a,{T0 * 1e3:.0f},600,7200,8.0,4,Pass\nb,{T0 * 1e3 + 6e4:.0f},,,2,1,",
        "\n".join(
            json.dumps(dict(zip(TABLE.split()[0].split(","), row.split(","), strict=True)))
            for row in TABLE.splitlines()[1:]
        ),
    ],
    ids=lambda text: "",
)
def test_a_table_as_people_save_it(text):
    read = history(text)
    assert summary(read) == IN_TABLE
    assert (read.jobs.submit_s[0], read.bad_rows) == (T0, 0)


def test_bad_rows_are_named_by_line_and_the_rest_is_read():
    good = TABLE.splitlines()[1]
    bad = [
        good.replace("2026-05-14 09:10:00", "yesterday"),
        good.replace(",8,", ",eight,"),
        good.replace("11:10", "08:10"),
        good + ",more",
        good.replace("u1", '"u1'),
        good.replace("2026-05-14 11", "2062-05-14 11"),
        good.replace(",8,", ",-8,"),
        good[:30],
    ]
    read = history(TABLE + "\n".join(bad))
    assert summary(read) == IN_TABLE
    assert read.bad_rows == len(bad)
    said = " ".join(notice.rpartition(":")[2] for notice in read.notices if notice.code == "rows_left_out")
    assert sorted(int(word.strip(".,")) for word in said.split() if word[0].isdigit()) == list(range(4, 12))


def test_a_row_of_sacct_that_was_cut_short_and_a_runaway_job_are_left_out():
    runaway = ROWS.splitlines()[-1].replace("13|", "99|").replace("05-14", "05-01")
    read = history(f"{SACCT}{runaway}\n15|cut|u1|lab")
    assert summary(read) == EXPECTED
    assert {notice.rpartition(": ")[2] for notice in read.notices} == {"line 12.", "line 13."}


def test_exports_that_overlap_count_each_run_once_as_it_ended():
    earlier = SACCT.replace("COMPLETED|2026-05-14T09:00:00|2026-05-14T09:10:00|2026-05-14T11:10:00", "{}")
    views = (
        "RUNNING|2026-05-14T09:00:00|2026-05-14T09:10:00|Unknown",
        "PENDING|2026-05-14T09:00:00|Unknown|Unknown",
    )
    assert sorted(summary(history("".join(map(earlier.format, views)) + SACCT)), key=str) == sorted(
        EXPECTED, key=str
    )


def test_local_times_across_a_change_of_the_clocks():
    text = "job,submit,start,end,gpus\n1,2026-03-29 01:00,2026-03-29 01:30,2026-03-29 03:30,1\n"
    read = history(text, timezone="Europe/Oslo")
    assert summary(read)[0][4:6] == (30, 60)
    assert read.jobs.submit_s[0] == datetime(2026, 3, 29, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty"),
        ("JobID    JobName\n-------- --------\n1        trai+\n", "Without -P"),
        ("JobID|JobName|State\n1|a|COMPLETED\n", "submit or start"),
        (HEADER + "\n", "no job"),
        ("job,submit,start,end\n1,5,6,7\n", "AllocTRES"),
        ('{"jobs": [', "line 1"),
        ('{"kind": "List", "items": []}', "column"),
        (TABLE.replace("2026-05-14", "03/04/2026"), "the day or the month"),
    ],
)
def test_what_is_no_history_is_refused_with_its_cause(text, said):
    with pytest.raises(InputError, match=said) as refusal:
        history(text)
    assert refusal.value.field == "jobs"


def pod(name, phase, gpus, start=None, ending=None, resource="nvidia.com/gpu", **status):
    conditions = [
        {
            "type": "PodScheduled",
            "status": str(bool(start)),
            "lastTransitionTime": f"2026-05-14T{start or '09:00'}:00Z",
        }
    ]
    states = [{"state": {"terminated": ending | {"finishedAt": "2026-05-14T11:00:00Z"}}}] if ending else []
    container = {"resources": {"limits": {resource: str(gpus)}}}
    return {
        "metadata": {"name": name, "namespace": "team", "creationTimestamp": "2026-05-14T09:00:00Z"},
        "spec": {
            "containers": [container, {"name": "sidecar"}],
            "initContainers": [container],
            "nodeName": "n1",
        },
        "status": {"phase": phase, "conditions": conditions, "containerStatuses": states, **status},
    }


def test_kubernetes_pods():
    pods = [
        pod("done", "Succeeded", 8, "09:30", {"reason": "Completed"}),
        pod("large", "Failed", 2, "10:00", {"reason": "OOMKilled"}, resource="amd.com/gpu"),
        pod("late", "Failed", 1, "10:00", {"reason": "Error"}, reason="DeadlineExceeded"),
        pod("pulling", "Pending", 1, "09:05"),
        pod("waiting", "Pending", 4),
    ]
    assert [row[:3] + row[4:6] for row in summary(history(json.dumps({"kind": "List", "items": pods})))] == [
        ("team/done", "completed", 8, 30, 90),
        ("team/large", "out_of_memory", 2, 60, 60),
        ("team/late", "timeout", 1, 60, 60),
        ("team/pulling", "running", 1, 5, None),
        ("team/waiting", "pending", 4, None, None),
    ]


def test_slurms_spellings():
    assert expand_hosts("g[08-10,3],r[1-2]n[1-2],solo") == [
        "g08",
        "g09",
        "g10",
        "g3",
        "r1n1",
        "r1n2",
        "r2n1",
        "r2n2",
        "solo",
    ]
    assert first_host("g[08-10,3],solo") == "g08"
    with pytest.raises(InputError, match="more than"):
        expand_hosts("n[1-99999][1-99999]")
    assert gpus_by_type("gpu:a100:2(S:0,1),gpu:1g.5gb:7(S:0),shard:a100:8") == {"a100": 2, "1g.5gb": 7}
    assert gpus_by_type("gpu:(null):3(IDX:0-2)") == gpus_by_type("gpu:3") == {"": 3}
    assert gpus_by_type("gres/gpu=3,gres/gpu:t4=1,gres/gpuutil=80") == {"t4": 1, "": 2}


def test_real_histories(shared_datasets):
    oslo = history((shared_datasets / "clusters/formats/oslo-sacct.txt").read_bytes())
    assert (len(oslo.jobs), oslo.bad_rows) == (122, 0)
    assert summary(oslo)[0] == ("1879824", "running", 1, 1, 6710, None, 20160)
    assert list(oslo.jobs.iloc[0][["user", "account", "queue", "node_list"]]) == [
        "uc-10000",
        "ac10000",
        "accel_long",
        "gpu-2",
    ]
    theta = history((shared_datasets / "clusters/thetagpu_jobs.csv.gz").read_bytes())
    assert (len(theta.jobs), theta.jobs.limit_s.min() >= 60) == (15_824, True)


@pytest.mark.parametrize("delimiter", ["|", "|#", ";", "\t"])
def test_sacct_with_no_header_may_have_another_delimiter(delimiter):
    times = ["2026-05-04T09:00:00", "2026-05-04T09:30:00", "2026-05-04T11:30:00"]
    rows = ([job, "ann", "COMPLETED", *times, "cpu=8,gres/gpu=4,node=1"] for job in ("101", "102"))
    assert gpucast.cluster_report(jobs="\n".join(map(delimiter.join, rows)).encode())["gpu_hours"] == 16
