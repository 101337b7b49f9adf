"""How far long work has come. A job's process writes it to a file, as any worker may be asked."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from flask import request

from gpucast_data.io.json_text import decode_json, encode_json
from gpucast_service.monitoring import SHARED_FOLDER_VARIABLE

_EVERY_S = 0.25


class Place(TypedDict):
    step: str
    done: int
    total: int


class ProgressFile:
    """Called with each step. Without a path it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._written_s = path, 0.0

    def __call__(self, step: str, done: int, total: int) -> None:
        if self.path and time.monotonic() - self._written_s > _EVERY_S:
            self._written_s = time.monotonic()
            with suppress(OSError):
                self.path.with_suffix(".new").write_bytes(
                    encode_json(Place(step=step, done=done, total=total))
                )
                self.path.with_suffix(".new").replace(self.path)


@contextmanager
def reported() -> Iterator[ProgressFile]:
    """For the current request, if its caller gave it an id."""
    path = _path_of(request.headers.get("X-Request-Id"))
    try:
        yield ProgressFile(path)
    finally:
        if path:
            path.unlink(missing_ok=True)


def place_of(request_id: str | None) -> object:
    with suppress(OSError):
        if path := _path_of(request_id):
            return decode_json(path.read_bytes(), "progress")
    return None


def _path_of(request_id: str | None) -> Path | None:
    if not request_id or not (folder := os.environ.get(SHARED_FOLDER_VARIABLE)):
        return None
    return Path(folder, f"{hashlib.sha256(request_id.encode(errors='replace')).hexdigest()}.progress")
