"""The one reader of users' YAML and JSON documents: sweeps and plans."""

import re
from functools import cache, partial
from pathlib import Path
from typing import Any

from gpucast_data.io.extras import require
from gpucast_data.io.json_text import MAX_NESTING, is_too_large, parse_json
from gpucast_data.io.text_files import plain_name, read_text
from gpucast_data.schema.errors import InputError, shown

MAX_YAML_CHARS = 2**20
MAX_YAML_VALUES = 200_000
# Decimal numbers alone: YAML 1.1 reads 010 as eight, 1:30 as ninety and 1e3 as text.
_NUMBERS = {
    "int": r"[-+]?\d[\d_]{0,299}",
    "float": r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?",
}


def read_document(path: str | Path, field: str) -> Any:
    """A file's plain data. JSON needs no PyYAML, which an offline node may lack."""
    text = read_text(path)
    if plain_name(Path(path)).suffix.lower() == ".json":
        return parse_json(text, field)
    require("yaml", "collect", f"Reading {Path(path).name}, which is not a .json file,")
    return _parse_yaml(text, field)


def _parse_yaml(text: str, field: str) -> Any:
    import yaml

    if len(text) > MAX_YAML_CHARS:
        raise InputError(
            field, f"A YAML file holds at most {MAX_YAML_CHARS:,} characters. Use JSON.", "too_large"
        )
    # Text that is copied from a page has no-break spaces.
    text = re.sub(r"(?m)^[ \xa0-]+|:\xa0+", lambda spaces: spaces[0].replace("\xa0", " "), text)
    try:
        value = yaml.load(text, Loader=_loader())
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(field, f"Not valid YAML{where}: {error.problem}.", "invalid_yaml") from error
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(field, f"Not valid YAML: {str(error).splitlines()[0]}.", "invalid_yaml") from error
    except RecursionError as error:
        raise _too_large(field) from error
    if is_too_large(value, MAX_YAML_VALUES):  # Aliases let a short file stand for an endless one.
        raise _too_large(field)
    return value


def _too_large(field: str) -> InputError:
    return InputError(
        field,
        f"A YAML file holds at most {MAX_YAML_VALUES:,} values, {MAX_NESTING} levels deep.",
        "too_large",
    )


@cache
def _loader() -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        merged = 0

        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen and not key.tag.endswith("merge"):
                    raise yaml.MarkedYAMLError(
                        problem=f"{shown(key.value)} appears twice", problem_mark=key.start_mark
                    )
                seen.add(str(key.value))
            return node

        def flatten_mapping(self, node: Any) -> None:
            """Merges of merges, by ``<<``, can double at each step."""
            super().flatten_mapping(node)
            self.merged += len(node.value)
            if self.merged > MAX_YAML_VALUES:
                raise RecursionError

    Loader.yaml_implicit_resolvers = {
        first: [pair for pair in pairs if not pair[0].endswith((*_NUMBERS, "timestamp"))]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    for (name, pattern), number in zip(_NUMBERS.items(), (int, float), strict=True):
        tag = f"tag:yaml.org,2002:{name}"
        Loader.add_implicit_resolver(tag, re.compile(f"{pattern}$", re.ASCII), list("-+.0123456789"))
        Loader.add_constructor(tag, partial(_number, number))
    return Loader


def _number(kind: type, loader: object, node: Any) -> Any:
    return kind(node.value.replace("_", ""))
