"""Which of a trace's columns hold the times and the lengths, and what the others could have changed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from gpucast_data.fields import suggestion
from gpucast_data.io.cells import number_readings
from gpucast_data.io.formatting import first_few
from gpucast_data.io.tables import snake_case
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice

_UNIT_WORDS = {
    "ms": "ms|msec|millis|milli|milliseconds",
    "us": "us|µs|μs|usec|micros|micro|microseconds",
    "ns": "ns|nsec|nanos|nano|nanoseconds",
    "s": "s|sec|secs|seconds|second",
    "min": "min|mins|minutes|minute",
    "h": "h|hr|hours|hour",
}
# Names are matched in lower case, without underscores.
_UNIT = f"(?:unix|epoch)?(?:in)?(?:{'|'.join(_UNIT_WORDS.values())})?(?:utc|gmt|local|iso|[ecmp][sd]?t)?"
_AT = "(?:at|time|timestamp|ts|datetime)?"
_ARRIVAL = f"(?:request|req)?(?:arrival|arrived|start|started|received|sent|send|submit|submitted){_AT}"
_GENERIC_TIME = "time|t|offset|elapsed|elapsedtime|hour"
# The best first.
_TIMES = (
    _ARRIVAL,
    "(?:request|event|log|unix|epoch|utc|local)?(?:timestamp|ts|datetime)|(?:requested|created?|creation|logged)"
    + _AT,
    "(?:event|log|unix|epoch|utc|local)time|timegenerated|epoch|unix|when",
    _GENERIC_TIME,
    "minute|second",
    "date|day|requesttime",
    f"(?:request|response)?(?:end|ended|finish|finished|completed|completion){_AT}",
)
_TOKENS = "(?:tokens?|toks?|len|length)(?:count|used|avg|mean|sum|total|perrequest)?"
_AHEAD = "(?:.*usage(?:metadata|details)?)?(?:num|n|no|avg|average|mean|total|sum|sumof)?"
_SIDES = {
    "input_tokens": ("input|prompt|context|request|prefill|in", "isl|promptevalcount|.*usage(details)?input"),
    "output_tokens": (
        "output|completion|generated|generation|gen|response|decode|candidates|out",
        "osl|evalcount|.*usage(details)?output",
    ),
}
_COUNT = "(?:num|n|total|numberof)?(?:model|api)?(?:requests|reqs|calls)|(?:request|req|call)?(?:count|cnt)"
# Anthropic's cached tokens and Gemini's thoughts are counted apart from the lengths. OpenAI's are within.
_PARTS = {
    "input_tokens": r".*cache(?:d|read|creation|write|hit)\w*tokens?(?:count)?|.*tokenscached",
    "output_tokens": r".*(?:reasoning|thinking|thoughts)\w*tokens?(?:count)?|.*tokensreasoning",
}
_APART = {"input_tokens": "cache(?:read|creation|write)input", "output_tokens": "thoughts"}
_HASHES = "(?:block|prefix)?(?:hashids|hashes)"
_STATUS = ".*(?:status|statuscode|error|errorcode|success|outcome)|code"
_EFFECTS = {
    ".*model(?:name|id|group)?|.*(?:endpoint|deployment|logtype)": "every row is planned for this one model",
    _STATUS: "requests that failed are planned for like the rest",
    f"{_HASHES}|.*prefix.*": "set serving.prefix_cache_hit_rate for shared prefixes",
    ".*(?:images?|audio|video).*": "only text is planned for",
}
_CLOCK, _DATE = r"^\d\d?:\d\d", r"^\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}$"
_MOST_NAMED = 30


@dataclass(frozen=True, kw_only=True)
class TraceColumns:
    time: str
    date: str | None
    count: str | None
    hashes: str | None
    lengths: dict[str, list[str]]
    """For each side, its column, then those that stand in where it is empty."""
    parts: dict[str, list[str]]
    """For each side, its cached or reasoning tokens."""
    has_status: bool

    def __iter__(self) -> Iterator[str]:
        lengths = chain(*self.lengths.values(), *self.parts.values())
        return iter(dict.fromkeys(filter(None, (self.time, self.date, self.count, self.hashes, *lengths))))


def choose_columns(
    head: Mapping[str, pa.Array], given: Mapping[str, str | None], has_lengths: bool = True
) -> TraceColumns:
    """``given`` names the columns that the user chose, by role."""
    sides = tuple(_SIDES) if has_lengths else ()
    names = sorted(head, key=lambda name: name.count("."))
    found = {
        "time": sorted(_times(names), key=lambda name: _time_rank(name, head[name])),
        "date": _matching("(?:request|event|log|start|arrival)?(?:date|day)(?:utc|local)?", names),
        "count": [name for name in _matching(_COUNT, names) if "." not in name and _are_counts(head[name])],
        "hash_ids": _matching(_HASHES, names),
        **{side: _lengths(side, names) for side in _SIDES},
    }
    for role, name in given.items():
        found[role] = [] if name is None else [_named(role, name, names)]
    needed = "timestamp" + ", input_tokens and output_tokens" * has_lengths
    for role in ("time", *sides):
        if not found[role]:
            raise InputError(
                "trace",
                f"The trace has no {role} column. It needs {needed}, and "
                f"has {_listed(list(head)) or 'none'}. Rename one, or name it in traffic.columns.{role}.",
                "missing_field",
            )
    time = found["time"][0]
    chosen = [found[role][0] for role in ("time", "count", *sides) if found[role]]
    if len(set(chosen)) < len(chosen):
        raise InputError("trace", "traffic.columns gives one column two roles. Name another.")
    if "date" not in given:  # Beside a bare time of day, a date counts whatever its name.
        named = [name for name in found["date"] if _all_match(head[name], r"\d")]
        others = [name for name in names if _all_match(head[time], _CLOCK) and _all_match(head[name], _DATE)]
        found["date"] = [] if _has_instants(head[time]) else [*named, *others]
    return TraceColumns(
        time=time,
        date=next((name for name in found["date"] if name != time), None),
        count=next(iter(found["count"]), None),
        # The requests of one row would all look like one prompt.
        hashes=None if found["count"] or not sides else next(iter(found["hash_ids"]), None),
        lengths={side: found[side] for side in sides},
        parts={side: [one for one in _matching(_PARTS[side], names) if one not in chosen] for side in sides},
        has_status=bool(_matching(_STATUS, names)),
    )


def unused_notices(names: Sequence[str], columns: TraceColumns, used: set[str]) -> Iterator[Notice]:
    effects = dict.fromkeys(_times(names), f"the times are those of {columns.time} (traffic.columns.time)")
    for side, (first, *others) in columns.lengths.items():
        effects |= dict.fromkeys(others, f"the lengths are those of {first} (traffic.columns.{side})")
    for pattern, effect in _EFFECTS.items():
        effects = dict.fromkeys(_matching(pattern, names), effect) | effects
    if not columns.lengths:
        sizes = _matching(".*(?:tokens?|len|length|size|images?|audio|video|hash|prefix).*", names)
        effects |= dict.fromkeys(sizes, "every request has the traced shapes")
    groups: dict[str, list[str]] = {}
    for name in names:
        if name not in used:
            effect = effects.get(name, "each row is planned from its time and lengths")
            groups.setdefault(effect, []).append(name)
    for effect, group in groups.items():
        verb = "was" if len(group) == 1 else "were"
        yield Notice("unused_column", f"The trace's {_listed(group)} {verb} not used: {effect}.")


def unit_in(name: str) -> str | None:
    """The unit that a column's name gives, as ``arrival_ms`` does."""
    last = re.split("[._]", name.removesuffix("_utc"))[-1]
    return next((unit for unit, words in _UNIT_WORDS.items() if re.fullmatch(words, last)), None)


def could_be_durations(name: str) -> bool:
    return bool(_matching(f"(?:{_GENERIC_TIME}|minute|second|(?:request|completion)time){_UNIT}", [name]))


def is_counted_apart(side: str, length: str, part: str) -> bool:
    own = "inputtoken|candidates"
    return bool(re.search(own, _squashed(length)) and re.search(_APART[side], _squashed(part)))


def _squashed(name: str) -> str:
    return re.sub("[._]", "", name)


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if any(re.fullmatch(pattern, _squashed(part)[-80:]) for part in (name, name.rpartition(".")[2]))
    ]


def _times(names: Sequence[str]) -> list[str]:
    return [name for pattern in _TIMES for name in _matching(f"(?:{pattern}){_UNIT}", names)]


def _time_rank(name: str, cells: pa.Array) -> tuple[bool, ...]:
    """Dates with times beat numbers that may be durations, unless a name says that those are arrivals."""
    is_end = bool(_matching(_TIMES[-1] + _UNIT, [name]))
    is_arrival = _matching(_ARRIVAL + _UNIT, [name]) and _all_match(cells, r"\d") and not _is_jumbled(cells)
    is_sure = is_arrival or (_has_instants(cells) and not is_end)
    is_constant = pc.count_distinct(cells).as_py() < 2 and not _all_match(cells, _CLOCK) and name != "hour"
    return is_constant, not is_sure, not is_sure and _is_jumbled(cells)


def _has_instants(cells: pa.Array) -> bool:
    """Whether they are dates with a time other than midnight, or numbers as large as times since 1970."""
    dated = pc.match_substring_regex(
        cells, r"\d[-/. ]\w.*[ T:]\d\d?:\d\d|\d{8}T\d|^[12]\d{9}(\d{3})*([.,]|$)"
    )
    midnight = pc.match_substring_regex(cells, r"[ T](0?0:00(:00)?(\.0*)?Z?|12:00(:00)? AM)$")
    return bool(pc.any(pc.and_not(dated, midnight)).as_py())


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())


def _is_jumbled(cells: pa.Array) -> bool:
    numbers = [number_readings(text or "").get(".", 0) for text in cells[:100].to_pylist()]
    return min(sum(a < b for a, b in pairwise(way)) for way in (numbers, numbers[::-1])) > len(numbers) / 5


def _are_counts(cells: pa.Array) -> bool:
    """Numbers, and not those of the rows."""
    first = cells[:100].to_pylist()
    is_index = len(first) > 4 and any(first == [str(one + at) for at in range(len(first))] for one in (0, 1))
    return not is_index and any(text and number_readings(text) for text in first)


def _lengths(side: str, names: Sequence[str]) -> list[str]:
    words, others = _SIDES[side]
    patterns = [f"{_AHEAD}(?:{word}{_TOKENS}|(?:native)?tokens{word})" for word in words.split("|")]
    found = [name for pattern in (*patterns, others) for name in _matching(pattern, names)]
    # What was used beats what was asked for, or totalled.
    asked = _matching(r"(?:total|sum).*|.*(?:cost|price|limit|max|details).*tokens?", found)
    return sorted(dict.fromkeys(found), key=lambda name: (name in asked, "token" not in name))


def _named(role: str, wanted: str, names: Sequence[str]) -> str:
    for name in names:
        if _squashed(name) == _squashed(snake_case(wanted)):
            return name
    raise InputError(
        "trace", f"traffic.columns.{role} is {shown(wanted)}, which it lacks.{suggestion(wanted, names)}"
    )


def _listed(names: Sequence[str]) -> str:
    return first_few((name[:60] for name in names), _MOST_NAMED)
