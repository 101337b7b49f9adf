import gzip
import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from gpucast_data.io import text_files
from gpucast_data.readers.traces.reading import TraceOptions, read_trace
from gpucast_data.schema.errors import InputError

EXPECTED = ([0, 0.5, 62], [1200, 30, 4000], [7, 300, 12])
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.0000001,1200,7\n"
    "2023-11-16 18:15:46.5000001,30,300\n2023-11-16 18:16:48.0000001,4000,12\n"
)
ROWS = list(zip(*EXPECTED, strict=True))
MOONCAKE = [
    {"timestamp": round(1000 * at), "input_length": i, "output_length": o, "hash_ids": [1]}
    for at, i, o in ROWS
]


def read(content, **options):
    return read_trace(content if isinstance(content, bytes) else content.encode(), TraceOptions(**options))


def said(trace):
    return " ".join([trace.reading, *trace.notices])


def timed(times, name="timestamp"):
    return f"{name}|isl|osl\n" + "".join(f"{time}|100|10\n" for time in times)


def log(record):
    return "".join(json.dumps(record(1_778_680_000 + at, i, o)) + "\n" for at, i, o in ROWS)


SPELLINGS = {
    "azure": AZURE,
    "azure 2024": AZURE.replace("46.0000001", "46+00:00").replace("000001", "00000+00:00"),
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    + "".join(f"{5 + at},ChatGPT,{i},{o},{i + o},API log\n" for at, i, o in ROWS),
    "mooncake": "\n".join(map(json.dumps, MOONCAKE)),
    "json list": json.dumps(MOONCAKE, indent=1),
    "json objects": "\n".join(json.dumps(row, indent=1) for row in MOONCAKE),
    "wrapped list": json.dumps({"object": "list", "data": MOONCAKE}),
    "openai": log(lambda t, i, o: {"created": t, "usage": {"prompt_tokens": i, "completion_tokens": o}}),
    "anthropic": log(
        lambda t, i, o: {
            "ts": t,
            "response": {"usage": {"input_tokens": 5, "cache_read_input_tokens": i - 5, "output_tokens": o}},
        }
    ),
    "gemini": log(
        lambda t, i, o: {
            "createTime": t,
            "usageMetadata": {"promptTokenCount": i, "candidatesTokenCount": o - 2, "thoughtsTokenCount": 2},
        }
    ),
    "opentelemetry": log(
        lambda t, i, o: {
            "endTimeUnixNano": str(int((t + o) * 1e9)),
            "startTimeUnixNano": str(int(t * 1e9)),
            "attributes": {"gen_ai.usage.input_tokens": i, "gen_ai.usage.output_tokens": o},
        }
    ),
    "two providers": log(
        lambda t, i, o: {
            "time": t,
            "usage": {"input_tokens": i, "output_tokens": o}
            if i == 30
            else {"prompt_tokens": i, "completion_tokens": o},
        }
    ),
    "toks": log(lambda t, i, o: {"arrival_time_ns": t % 1000 * 1e9, "input_toks": i, "output_toks": o}),
    "unsorted": "arrival_s,input_tokens,output_tokens\n72,4000,12\n10,1200,7\n10.5,30,300\n",
    "milliseconds": "Time (ms),Prompt Tokens,Completion Tokens\n0,1200,7\n500,30,300\n62000,4000,12\n",
    "epoch ms": "ts,isl,osl\n1700000000000,1200,7\n1700000000500,30,300\n1700000062000,4000,12\n",
    "spreadsheet": "Our traffic\n\ntime;input tokens;output tokens\n0;1.200;7\n\n0,5;30;300\n62;4.000;12\n",
    "prompts": 'ts,prompt,isl,osl\n0,"a\nb",1200,7\n# a remark\n0.5,"c,""d""",30,300\n62,,4000,12\n',
    "total row": AZURE + "Total,5230,319\n",
    "remark": "// exported\n" + "\n".join(map(json.dumps, MOONCAKE)),
    "day first": AZURE.replace("2023-11-16", "16/11/2023"),
    "one ambiguous day": AZURE.replace("2023-11-16", "03/04/2023"),
    "latency": "time_ms,timestamp,isl,osl\n"
    + "".join(f"{o},{1_700_000_000 + at},{i},{o}\n" for at, i, o in ROWS),
    "date and time": "date,time,isl,osl\n2026-05-13,23:59:00,1200,7\n2026-05-13,23:59:00.5,30,300\n"
    "2026-05-14,00:00:02,4000,12\n",
    "date by any name": "Datum;Zeit;time;isl;osl\n13.05.26;x;23:59:00;1200;7\n13.05.26;x;23:59:00,5;30;300\n"
    "14.05.26;x;00:00:02;4000;12\n",
    "latency named time": "time_ms,time,isl,osl\n" + "".join(f"{o},{at},{i},{o}\n" for at, i, o in ROWS),
    "zones": "timestamp,isl,osl\n2024-01-01T00:00:00Z,1200,7\n2024-01-01T01:00:00.5+01:00,30,300\n"
    "2024-01-01T00:01:02Z,4000,12\n",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_requests(text):
    requests = read(text).requests
    columns = requests.arrival_s, requests.input_tokens, requests.output_tokens
    assert [column.tolist() for column in columns] == list(map(pytest.approx, EXPECTED))


def test_the_reading_names_the_columns_the_span_and_the_rate():
    trace = read(AZURE)
    assert trace.reading == (
        "The trace's time was read from timestamp (dates and times), and its lengths from context_tokens and "
        "generated_tokens: 3 requests over 62 s, a mean of 0.04839 a second."
    )
    assert not trace.notices


STYLES = [
    "%Y-%m-%d %H:%M:%S,%f",
    "%Y/%m/%d %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%y %H:%M:%S",
    "%d.%m.%y %H:%M:%S",
    "%d-%b-%y %H:%M:%S",
    "%b %e %H:%M:%S",
    "%m-%d %H:%M:%S",
    "%a %b %e %H:%M:%S PST %Y",
    "%a, %d %b %Y %H:%M:%S GMT",
    "[%d/%b/%Y:%H:%M:%S -0700]",
    "%Y-%m-%d %H:%M:%S.%f +0100 CET m=+0.%S",
    "%Y-%m-%d %H:%M:%S IST",
    "%a %b %d %Y %H:%M:%S GMT-0700 (Pacific Daylight Time)",
    "%b %d, %Y @ %H:%M:%S.000",
    "%B %d, %Y at %I:%M:%S\u202f%p",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d%H%M%S",
    "%H:%M:%S",
    "%I:%M:%S %p",
    "%M:%S.0",
    "%s",
    "%s000000",
    "%s000000000",
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("way", [1, -1])
def test_every_style_of_time_crosses_the_new_year(style, way):
    start = datetime(2025, 12, 31, 23, 59, 58, tzinfo=UTC)
    times = [(start + timedelta(seconds=at)).strftime(style) for at in (0, 1, 3, 44)]
    assert read(timed(times[::way])).requests.arrival_s.tolist() == [0, 1, 3, 44]


@pytest.mark.parametrize(
    ("times", "options", "span_s", "words"),
    [
        (["2026-11-01 01:59:58 PDT", "2026-11-01 01:00:02 PST"], {}, 4, ""),
        (["2026-11-01 01:59:58", "2026-11-01 01:00:02"], {}, 4, "repeats an hour at line 3"),
        (["2026-03-08 01:59:58", "2026-03-08 03:00:02"], {}, 4, "skips an hour at line 3"),
        (["2026-03-09 01:59:58", "2026-03-09 03:00:02"], {}, 3604, ""),
        (["2026-03-08T01:59:58Z", "2026-03-08T03:00:02Z"], {}, 3604, ""),
        (["Feb 28 23:59:58", "Mar  1 00:00:02"], {}, 4, ""),
        (["Feb 29 23:59:58", "Mar  1 00:00:02"], {}, 4, ""),
        (["26-05-13 23:59:58", "26-05-14 00:00:02"], {"date_order": "ymd"}, 4, ""),
        (["5/11/2026 23:59:58", "5/12/2026 00:00:02"], {"date_order": "mdy"}, 4, ""),
        ([f"{at % 60:02}:00.0" for at in range(0, 150, 10)], {}, 8400, "the next hour"),
        (["08:00:00", "21:00:00"], {}, 13 * 3600, ""),
        (["14:00", "14:02"], {"time_unit": "min"}, 120, ""),
        (["14:00", "14:02"], {"time_unit": "s"}, 2, "minutes and seconds"),
        (["14:00", "44:02"], {}, 1802, "minutes and seconds"),
        (["0 days 23:59:58", "1 days 00:00:02"], {}, 4, ""),
        (["46155.5", "46155.50004629630"], {}, 4, "spreadsheet's dates"),
        (["46155.5", "46157.5"], {"time_unit": "d"}, 2 * 86400, "in d"),
        ([0, 120], {}, 120, "read in s, so it lasts 2.0 minutes"),
        ([0, 120], {"time_unit": "ms"}, 0.12, "in ms"),
    ],
)
def test_clocks_that_wrap_change_or_need_a_word(times, options, span_s, words):
    trace = read(timed(times), **options)
    assert trace.requests.arrival_s[-1] == pytest.approx(span_s)
    assert words in said(trace)


@pytest.mark.parametrize(
    ("style", "step_s"), [("%m/%d/%Y %H:%M", 60), ("%Y-%m-%d %H:00:00", 3600), ("%H:%M:%S", 1), ("%s", 300)]
)
def test_rounded_times_are_spread_as_random_arrivals(style, step_s):
    start = datetime(2026, 5, 13, 14, tzinfo=UTC)
    text = timed((start + timedelta(seconds=at // 200 * step_s)).strftime(style) for at in range(1200))
    trace = read(text)
    gaps_s = np.diff(trace.requests.arrival_s)
    assert gaps_s.mean() == pytest.approx(step_s / 200, rel=0.01)
    assert gaps_s.std() == pytest.approx(gaps_s.mean(), rel=0.15)
    assert "spread" in said(trace)
    assert len(set(read(text, spread=False).requests.arrival_s)) == 6


@pytest.mark.parametrize("stray", ["1970-01-01 00:00:00", "0001-01-01T00:00:00Z", "2026-05-14 14:00:00"])
def test_a_stray_row_is_left_out_and_named(stray):
    times = [f"2026-05-13 14:00:{at:02}" for at in range(40)]
    trace = read(timed([*times[:7], stray, *times[7:]]))
    assert trace.requests.arrival_s.tolist() == list(range(40))
    assert "Left out line 9" in said(trace)


@pytest.mark.parametrize("totals", [False, True])
def test_a_row_stands_for_its_count_of_requests(totals):
    counts = [30, 0, 90, 60]
    rows = [
        f"2026-05-13,{9 + at},{count},{1000 * (count if totals else 1)},{20 * (count if totals else 1)}\n"
        for at, count in enumerate(counts)
    ]
    text = "date,hour,requests,input_tokens,output_tokens\n" + "".join(rows)
    requests = read(text).requests
    assert (len(requests), set(requests.input_tokens), set(requests.output_tokens)) == (180, {1000}, {20})
    assert requests.arrival_s[-1] == pytest.approx(4 * 3600, rel=0.05)
    assert len(read(text, columns={"count": None}).requests) == 4


def test_every_column_is_used_or_named():
    extras = ["end_time", "prompt_len", "cached_tokens", "reasoning_tokens", "model", "status", "weight"]
    rows = "".join(f"{at},100,10,{at + 9},400,25,4,m{at},200,2\n" for at in range(5))
    trace = read(f"start_time_s,input_tokens,output_tokens,{','.join(extras)}\n{rows}")
    assert all(name in said(trace) for name in extras)
    assert "prefix_cache_hit_rate to 0.25" in said(trace)
    assert (set(trace.requests.input_tokens), set(trace.requests.output_tokens)) == ({100}, {10})


def test_columns_can_be_named():
    columns = {"time": "Began (s)", "input_tokens": "a", "output_tokens": "B"}
    assert read("Began (s),a,b\n0,5,6\n2,7,8\n", columns=columns).requests.output_tokens.tolist() == [6, 8]


def test_requests_that_a_gateway_turned_away_are_left_out_and_counted():
    trace = read('{"created": 1778680000, "status": 429, "usage": null}\n' + SPELLINGS["openai"])
    assert len(trace.requests) == 3
    assert "Left out 1 of the trace's rows" in said(trace)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_joined_files_are_read_whole_across_batches(monkeypatch, encoding, ending):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 256)
    notes = ["é", '"two\nlines"', ""]
    rows = [f"{at},{notes[at % 3] * (at < 50)},{at + 1},7" for at in range(200)]
    parts = [ending.join(["time_s,note,isl,osl", *part]).encode(encoding) for part in (rows[:90], rows[90:])]
    requests = read(b"".join(map(gzip.compress, parts))).requests
    assert requests.input_tokens.tolist() == list(range(1, 201))
    with pytest.raises(InputError, match="Line 219: isl"):
        read(ending.join(["time_s,note,isl,osl", *rows, "200,,many,7"]).encode(encoding))


def test_a_trace_past_a_limit_is_refused_before_it_is_parsed():
    for limit, cause in (({"most_requests": 50}, "over 50 lines"), ({"most_bytes": 500}, "over 500 B")):
        with pytest.raises(InputError, match=cause):
            read(gzip.compress(b"no table\n" * 99), **limit)
    with pytest.raises(InputError, match="2 to 50 requests, got 60"):
        read("time_s,count,isl,osl\n0,30,1,1\n1,30,1,1\n", most_requests=50)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("time,tokens\n0,1\n1,1\n", "no input_tokens column"),
        ("time,isl,osl\n0,5,1\n1,-5,1\n", "Line 3: isl must be a whole number"),
        ("time,isl,osl\n0,5,1\n1,5,\n", "Line 3: osl"),
        ("time,isl,osl\n0,5,1\nsoon,5,1\n", "Line 3: time"),
        ("time,isl,osl\n0,5,1\n1,5,000,1\n", "Line 3 has 4 cells"),
        ("time,isl,osl\n2024-01-01,5,1\nsoon,5,1\n", "Line 3, column time: 'soon' is not a date"),
        ("time,isl,osl\n2024-01-01,5,1\n,5,1\n", "Line 3, column time"),
        ("time,isl,osl\n1,5,1\n1,5,1\n", "same time"),
        ("time,isl,osl\n1,5,1\n", "needs 2 to"),
        ("time,isl,osl\n", "needs 2 to"),
        ('{"time": 0, "isl": 1, "osl": 1}\n{"time": 1, "isl": true, "osl": 1}', "Request 2: isl"),
        ('{"time": 0, "isl": 1, "osl": 1}\n[3]', "Request 2 must be an object"),
        ('{"time": 0, "isl": 1, "osl": 1}\n{"time": 1,\n', "Not valid JSON at line"),
        (gzip.compress(AZURE.encode())[:-12], "Cannot read"),
        (timed(["03/04/2024 9:00", "04/04/2024 9:00"]), "the day or the month"),
        (timed(["26-05-13 23:59:58", "26-05-14 00:00:02"]), "the year, the day or the month"),
        (timed(["14:00", "14:01"]), "hours and minutes, or minutes and seconds"),
        (timed(["09:00:00", "17:00:00", "09:00:00", "17:00:00"]), "names no day"),
        (timed(["2026-05-13 14:00:00 IST", "2026-05-13 14:00:00 UTC"]), "its zone"),
        (timed(["2026-05-13 14:00:00", "14:00:01"]), "is not like"),
        (timed(["2026-05-13", "2026-05-13", "2026-05-14"]), "whole days only"),
        (timed(["46155.5", "46157.5"]), "seconds, or a spreadsheet's days"),
        (timed(["1.77868E+12", "1.77869E+12"]), "has rounded"),
        (timed(range(0, 30_000, 250)), "has no unit"),
        (timed([1_778_680_000, 1_778_680_009], "timestamp_ms"), "named as ms"),
        (timed([900, 200, 500, 100] * 6, "time_ms"), "how long requests took"),
        (timed([*range(9), *range(1_778_680_000, 1_778_680_060)]), "between line 10 and line 11"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_or_doubtful_trace_names_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)
