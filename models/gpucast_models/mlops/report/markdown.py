"""The report as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpucast_data.io.formatting import percent, printable
from gpucast_models.bundle.power import PART as POWER
from gpucast_models.mlops.report.content import ALL, SPLITS, Entry, Report
from gpucast_models.mlops.report.overview import part_overview

TITLE = "# gpucast accuracy report"

_METHOD = (
    "Error is |predicted - measured| / measured. *Coverage* is the share of measurements inside the 90% "
    "interval. *Roofline* is the mean error of a plain roofline at 75% of the data sheet's rates, and "
    "*forest* that of a random forest. A dash means not scored."
)
_FIGURES = {
    "mean": "mean",
    "median": "median",
    "p90": "p90",
    "coverage": "coverage",
    "roofline": "roofline_mean",
    "forest": "forest_mean",
}
# All that can open markup, a link or a formula. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", re.IGNORECASE)


def render(report: Report, plots: Mapping[tuple[str, str], Mapping[str, str]]) -> str:
    """``plots`` holds, for each section, its images' paths by caption."""
    blocks = [TITLE, f"Bundle {_text(report.bundle.version)}. **{_text(report.note)}**", _METHOD]
    if headline := report.scores.get("headline"):
        blocks += ["## Headline", _pairs(("score", "value"), {k: percent(v) for k, v in headline.items()})]
    for split, target in report.sections():
        title, meaning = SPLITS[split]
        blocks += [f"## {title}: {target}", meaning]
        blocks += _section(report.entries("groups", split, target), plots[split, target])
    if report.scores is report.bundle.scores and (power := POWER.find(report.bundle)):
        blocks += _power(power.scores)
    if "dropped" in report.scores:
        blocks += _counts("Rows left out of these scores", "rule", report.scores["dropped"])
    if clock_model := report.scores.get("clock_model"):
        figures = {name: f"{value:,.4g}" for name, value in clock_model.items()}
        blocks += ["## Power caps and locked clocks", _pairs(("figure", "value"), figures)]
    return "\n\n".join([*blocks, *_training(report.bundle.provenance)]) + "\n"


def _section(groups: Sequence[Entry], plots: Mapping[str, str]) -> Iterator[str]:
    groups = sorted(groups, key=lambda one: [(one[key] != ALL, one[key]) for key in ("op", "dtype", "gpu")])
    if pooled := [group for group in groups if group["gpu"] == ALL]:
        yield _scores(pooled, ("op", "dtype"))
    for caption, path in plots.items():
        yield f"![{caption}]({path})"
    by_gpu = [group for group in groups if group["gpu"] != ALL]
    for op in dict.fromkeys(group["op"] for group in by_gpu):
        yield f"### {_text(op)}, by GPU"
        yield _scores([group for group in by_gpu if group["op"] == op], ("dtype", "gpu"))


def _power(scores: Entry) -> Iterator[str]:
    part = part_overview(POWER.name, scores)
    yield from (f"## {part['title']}", part["meaning"])
    for section in part["sections"]:
        rows = ({**row, "work": " on ".join(row["path"])} for row in section["rows"])
        yield from (f"### {section['title']}", _scores(rows, ("work",)))
    counts = {f"{op}: {rule}": n for op, own in scores.get("readings", {}).items() for rule, n in own.items()}
    yield from _counts("Readings of power", "verdict", counts)


def _training(provenance: Entry) -> Iterator[str]:
    yield from _counts("Training rows", "op", provenance.get("rows", {}))
    yield from _counts("Rows dropped from training", "rule", provenance.get("dropped", {}))
    if carried_over := provenance.get("carried_over"):
        yield from ("## Carried over", "\n".join(f"- {_text(sentence)}" for sentence in carried_over))
    if digests := provenance.get("data_digests"):
        yield from ("## Training data", _table(("source", "SHA-256"), digests.items(), labels=2))


def _counts(title: str, label: str, counts: Mapping[str, int]) -> tuple[str, str]:
    rows = {name: f"{count:,}" for name, count in counts.items() if count}
    return f"## {title}", _pairs((label, "rows"), rows) if rows else "None."


def _scores(groups: Iterable[Entry], labels: Sequence[str]) -> str:
    rows = (
        [
            *(group[label] for label in labels),
            f"{group['rows']:,}",
            *(percent(group.get(key)) for key in _FIGURES.values()),
        ]
        for group in groups
    )
    return _table([*labels, "rows", *_FIGURES], rows, labels=len(labels))


def _pairs(header: tuple[str, str], values: Mapping[str, str]) -> str:
    return _table(header, values.items(), labels=1)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """The first ``labels`` columns are aligned left, and the others right."""
    rule = ["---" if column < labels else "---:" for column in range(len(header))]
    lines = [header, rule, *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
