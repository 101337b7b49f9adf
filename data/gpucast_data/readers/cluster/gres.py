"""The GPUs in Slurm's two spellings: TRES (``gres/gpu:a100=2``) and GRES (``gpu:a100:2(S:0-1)``)."""

import re

_TRES = re.compile(r"(?:^|,)\s*gres/gpu(?::([^=,]+))?=(\d{1,7})\b", re.IGNORECASE)
_GRES = re.compile(r"(?:gres[:/])?gpu(?::([^:]+?))??(?::no_consume)?(?::(\d{1,7}))?", re.IGNORECASE)
_SOCKETS_OR_INDICES = re.compile(r"\((?!null\))[^)]*\)?")
_NODES = re.compile(r"(?:^|,)node=(\d{1,7})\b")


def gpus_by_type(text: str) -> dict[str, int]:
    """GPUs of no stated type are under the empty name."""
    if "=" in text:
        typed = {kind: int(count) for kind, count in _TRES.findall(text)}
        # The untyped entry is the total.
        untyped = typed.pop("", 0) - sum(typed.values())
        return typed | ({"": untyped} if untyped > 0 else {})
    counts: dict[str, int] = {}
    for item in _SOCKETS_OR_INDICES.sub("", text).split(","):
        if found := _GRES.fullmatch(item.strip()):
            kind = (found[1] or "").replace("(null)", "")
            counts[kind] = counts.get(kind, 0) + int(found[2] or 1)
    return counts


def nodes_in(tres: str) -> int | None:
    return int(found[1]) if (found := _NODES.search(tres)) else None
