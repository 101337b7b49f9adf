"""The manual's pages, and the examples on them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "benchmarks/README.md", *sorted(f"docs/{it.name}" for it in ROOT.glob("docs/*.md"))]


class Example(NamedTuple):
    """One command of a shell, or a whole block of Python."""

    text: str
    is_python: bool = False
    shown_output: str = ""


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [text for kind, text in _blocks(page) if kind == language]


def examples_on(page):
    """In order. A block that starts with a file's name is source, which test_extending.py puts in place."""
    for language, text in _blocks(page):
        if language == "python" and not re.match(r"# \S+\.py\b", text):
            yield Example(text, is_python=True)
        elif language == "console":
            for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$).*\n)*)", text, re.MULTILINE):
                yield Example(command, shown_output=output)
        elif language == "sh" or (language == "text" and text.startswith("gpucast ")):
            yield from map(Example, _commands(text))


def _blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def _commands(script):
    command = ""
    for line in script.replace("\\\n", "").splitlines():
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # A quotation goes on in the next line.
            continue
        if words:
            yield re.sub(r"\s+# .*", "", command)
        command = ""
