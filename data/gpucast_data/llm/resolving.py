"""What a query's ``model`` names: a built-in id, a config object, a path, or any id on the Hub."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from gpucast_data.llm.architecture import Architecture
from gpucast_data.llm.configs.checkpoints import CONFIG, Checkpoint, HubError, from_file, from_hub, from_text
from gpucast_data.llm.configs.config import Config, family, table
from gpucast_data.llm.configs.reading import read_config
from gpucast_data.schema.errors import InputError, shown
from gpucast_data.schema.notices import Notice

_LONGEST_NAME = 4096


def known_models() -> list[str]:
    """The built-in ids."""
    return list(table("models")["models"])


@cache
def _ids_by_spelling() -> dict[str, tuple[str, str]]:
    """Each id and its siblings of the same shape, in lower case, with and without the organisation."""
    spellings = {}
    for model_id, facts in table("models")["models"].items():
        organisation = model_id.partition("/")[0]
        for name in (model_id.partition("/")[2], *facts.get("also", "").split()):
            full = f"{organisation}/{name}"
            spellings[name.lower()] = spellings[full.lower()] = model_id, full
    return spellings


def _facts(model_id: str) -> dict[str, Any]:
    facts = table("models")["models"][model_id]
    return {**(_facts(facts["like"]) if "like" in facts else {}), **facts}


@cache
def _built_in(model_id: str, served_as: str) -> Architecture:
    facts = _facts(model_id)
    stored = table("models")["formats"].get(facts.get("quantised"))
    return replace(read_config({}, facts | {"quantisation": stored}), name=model_id, served_as=served_as)


def resolve_model(value: object, *, local: bool) -> Architecture:
    """The architecture that ``value`` names. Only a ``local`` caller may read a path or reach the Hub."""
    if isinstance(value, Architecture):
        return value
    name, checkpoint = _find(value, local)
    if checkpoint is None:
        return _built_in(*_ids_by_spelling()[name.lower()])
    try:
        text = json.dumps(checkpoint.config, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            "model", f"A model's config must be an object that JSON can hold: {error}."
        ) from error
    return _read(text, name, checkpoint.served_as, checkpoint.warnings)


def config_of(value: object, *, local: bool) -> Mapping[str, Any] | None:
    """The config that ``resolve_model`` reads, with its side files folded in. None for a built-in id."""
    checkpoint = _find(value, local)[1]
    return checkpoint.config if checkpoint else None


def outer_config(value: object, *, local: bool) -> Config:
    """The top of a model's config, or a built-in model's facts, for what its architecture leaves out."""
    known, (name, checkpoint) = family(resolve_model(value, local=local).model_type), _find(value, local)
    if checkpoint:
        return Config(from_text(json.dumps(checkpoint.config, default=_plain)), known)
    return Config({}, known | _facts(_ids_by_spelling()[name.lower()][0]))


def _plain(value: object) -> object:
    """A config made in Python may hold any mapping, NumPy's numbers and torch's dtypes."""
    return dict(value) if isinstance(value, Mapping) else getattr(value, "item", value.__str__)()


@lru_cache(maxsize=16)
def _read(text: str, name: str, served_as: str | None, warnings: tuple[Notice, ...]) -> Architecture:
    """A search reads its model for every layout, and a quantiser's lists take milliseconds to match."""
    model = read_config(from_text(text))
    return replace(model, name=name or model.name, served_as=served_as, warnings=model.warnings + warnings)


def _find(value: object, local: bool) -> tuple[str, Checkpoint | None]:
    """The name that was given, if any, and its checkpoint unless it is built in."""
    if isinstance(value, Mapping):
        return "", Checkpoint(value)
    name = fspath(value) if isinstance(value, PathLike) else value
    if isinstance(name, str) and name.lstrip().startswith("{"):
        return "", Checkpoint(from_text(name))
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _LONGEST_NAME or not name.isprintable():
        message = f"model must be a Hugging Face id or the object in a config.json, got {shown(value)}."
        raise InputError("model", message)
    name = name.strip()
    if local and (file := _config_file(name)):
        return name, from_file(file)
    if name.lower() in _ids_by_spelling():
        return name, None
    if not local:
        raise _unknown(name, "For any other model, give the object in its config.json.")
    if isinstance(value, PathLike) or name.endswith(".json") or name.startswith((".", "/", "~")):
        raise InputError("model", f"There is no config.json at {shown(name)}.", "unreadable_file")
    if name.count("/") != 1:
        raise _unknown(name, "An id on the Hugging Face Hub is written organisation/name.")
    try:
        return name, from_hub(name)
    except HubError as error:
        raise _unknown(name, str(error)) from error


def _config_file(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return next((file for file in (path, path / CONFIG) if file.is_file()), None)
    except (OSError, RuntimeError):
        return None


def _unknown(name: str, advice: str) -> InputError:
    spellings = _ids_by_spelling()
    close = difflib.get_close_matches(name[:80].lower(), spellings, n=8, cutoff=0.5)
    nearest = list(dict.fromkeys(spellings[spelling][0] for spelling in close))[:3]
    hint = f" The nearest built-in ids are {', '.join(nearest)}." if nearest else ""
    return InputError("model", f"Unknown model {shown(name)}.{hint} {advice}", "unknown_model")
