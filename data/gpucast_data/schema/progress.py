"""How long work tells its caller how far it has come."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the step, the steps done and the steps in all."""


def silent(step: str, done: int, total: int) -> None:
    """A Progress that shows nothing."""
