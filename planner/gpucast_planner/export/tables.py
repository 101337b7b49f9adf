"""A plan's answer as named tables."""

from collections.abc import Mapping

from gpucast_data.io.flattening import Row, flattened

MAIN_TABLES = ("front", "comparison", "oversubscription", "quarters", "scenarios", "cases", "pools")
SENTENCES = ("headline", "assumptions", "warnings", "notices")


def tables_of(answer: Mapping[str, object]) -> dict[str, list[Row]]:
    """``summary`` has one row, of all that is not a list. Each list is a table, the main one first."""
    single = {name: value for name, value in answer.items() if not isinstance(value, list)}
    lists = {name: rows for name in (*MAIN_TABLES, *answer) if isinstance(rows := answer.get(name), list)}
    return {"summary": [dict(flattened(single))]} | {
        name: [{"text": item} if isinstance(item, str) else dict(flattened(item)) for item in rows]
        for name, rows in lists.items()
    }
