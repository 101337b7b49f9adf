import json

import numpy as np
import pytest

from gpucast_data.readers.traces.reading import TraceOptions, read_trace
from gpucast_planner.spec.traffic import TraceTraffic

# The last has the ids of others, but after another start.
PROMPTS = [(1500, [0, 1, 2]), (600, [0, 3]), (2000, [0, 1, 4, 5]), (1500, [0, 1, 2]), (9, []), (1024, [7, 1])]
REUSABLE = [0, 512, 1024, 1499, 0, 0]


def json_lines(prompts):
    return "\n".join(
        json.dumps({"timestamp": 1001 * at, "input_length": tokens, "output_length": 5, "hash_ids": ids})
        for at, (tokens, ids) in enumerate(prompts)
    )


def table(cell, separator=","):
    rows = [(1001 * at, tokens, 5, f'"{cell(ids)}"') for at, (tokens, ids) in enumerate(PROMPTS)]
    header = ("timestamp", "input_length", "output_length", "Hash IDs")
    return "\n".join(separator.join(map(str, row)) for row in (header, *rows))


@pytest.mark.parametrize(
    "text",
    [
        json_lines(PROMPTS),
        "\n".join(json_lines(PROMPTS).splitlines()[::-1]),
        json_lines([(tokens, [f"ab{at}" for at in ids]) for tokens, ids in PROMPTS]),
        json_lines([(tokens, [2**64 - 1 - at for at in ids]) for tokens, ids in PROMPTS]),
        table(str),
        table(lambda ids: " ".join(map(str, ids)), ";"),
    ],
)
def test_hash_ids_say_which_prompts_begin_alike(text):
    trace = read_trace(text.encode())
    assert trace.requests.reusable_tokens().tolist() == REUSABLE
    assert "in blocks of 512, 46%" in trace.reading
    assert not any("hash" in notice for notice in trace.notices)


def test_the_size_of_a_block_follows_from_the_lengths():
    trace = read_trace(json_lines([(100, [*range(7)]), (70, [0, 1, 2, 8, 9])]).encode())
    assert trace.requests.reusable_tokens().tolist() == [0, 48]


@pytest.mark.parametrize(
    ("prompts", "columns"), [([(9000, [0]), (600, [0, 1, 2, 3])], {}), (PROMPTS, {"hash_ids": None})]
)
def test_ids_that_are_not_used_are_named(prompts, columns):
    trace = read_trace(json_lines(prompts).encode(), TraceOptions(columns=columns))
    assert trace.requests.prefixes is None
    assert any("hash_ids was not used" in notice for notice in trace.notices)


@pytest.mark.parametrize("scale", [0.25, 3.5])
def test_a_resized_trace_shares_as_much(scale):
    draw, turns, prompts = np.random.default_rng(0), [0] * 1000, []
    for chat in draw.permutation(np.repeat(np.arange(1000), 4)).tolist():
        turns[chat] += 1
        prompts.append((512 * (1 + turns[chat]), [-1, *range(4 * chat, 4 * chat + turns[chat])]))
    traffic = TraceTraffic(read_trace(json_lines(prompts).encode()).requests)
    whole, resized = traffic.requests(), traffic.requests(scale)

    assert len(resized) == pytest.approx(scale * len(whole), rel=0.15)
    assert (np.diff(resized.arrival_s) >= 0).all()
    for requests in (whole, resized):
        assert requests.reusable_tokens().sum() / requests.input_tokens.sum() == pytest.approx(
            10 / 14, abs=0.01
        )


def test_mooncakes_trace_repeats_what_its_source_says(shared_datasets):
    trace = read_trace(shared_datasets / "traces" / "mooncake_conversation_trace.jsonl.gz")
    assert "in blocks of 512, 37%" in trace.reading
