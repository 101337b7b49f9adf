"""Writing to the terminal: tables, JSON, messages and progress. Users' text is never markup."""

import json
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from gpucast_data.io.flattening import Row, columns_of
from gpucast_data.io.formatting import cell_text, printable_lines, table_text
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.progress import Progress


def print_json(value: object) -> None:
    """One line of JSON."""
    print(json.dumps(value, allow_nan=False))


@contextmanager
def errors_as_json(wanted: bool) -> Iterator[None]:
    """A program that asked for JSON finds bad input on stdout too. The error still ends the command."""
    try:
        yield
    except InputError as error:
        if wanted:
            print_json(error.to_json())
        raise


def print_error(message: str) -> None:
    _print_to_stderr(f"Error: {message}")


def print_warning(message: str) -> None:
    _print_to_stderr(f"Warning: {message}")


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print_warning(message)


def print_table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> None:
    print(table_text(rows, right_aligned))


def print_rows(rows: Sequence[Row]) -> None:
    """Records under their column names, with numbers on the right. A column that is all empty is left out."""
    names = [name for name in columns_of(rows) if any(row.get(name) is not None for row in rows)]
    numeric = [
        at for at, name in enumerate(names) if any(type(row.get(name)) in (int, float) for row in rows)
    ]
    print_table([names, *([cell_text(row.get(name)) for name in names] for row in rows)], numeric)


def print_sentences(title: str, sentences: Sequence[str]) -> None:
    if sentences:
        print()
        print_table([(title,), *((f"  {sentence}",) for sentence in sentences)])


def _print_to_stderr(text: str) -> None:
    sys.stdout.flush()  # Keeps the order where both streams go to one place.
    print(printable_lines(text), file=sys.stderr)


_LOG_LINE_EVERY_S = 30
_QUIET_S = 2


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    """A callback of (step, done, total): a bar on a terminal, and otherwise plain lines for a log."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    step_name = bars.TextColumn("{task.description}", markup=False)
    columns = (step_name, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        logged_step, logged_at = "", 0.0

        def show(step: str, done: int, total: int) -> None:
            nonlocal logged_step, logged_at
            bar.update(task, description=step, completed=done, total=total)
            now = time.monotonic()
            if not console.is_terminal and (step != logged_step or now - logged_at > _LOG_LINE_EVERY_S):
                print(f"[{done}/{total}] {step}", file=sys.stderr)
                logged_step, logged_at = step, now

        yield show


@contextmanager
def progress_if_long() -> Iterator[Progress]:
    """The same, but quick work shows nothing."""
    due_at = time.monotonic() + _QUIET_S
    with ExitStack() as stack:

        @cache
        def shown() -> Progress:
            return stack.enter_context(progress_on_stderr())

        def show(step: str, done: int, total: int) -> None:
            if time.monotonic() >= due_at:
                shown()(step, done, total)

        yield show
