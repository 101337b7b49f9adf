"""Several text files as one output: a folder or an archive."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpucast_data.io.outputs import write_output
from gpucast_data.schema.errors import InputError


@contextmanager
def new_folder(folder: Path | None, field: str) -> Iterator[Callable[[Mapping[str, str]], None] | None]:
    """Gives what takes its files, which are written if the block ends well. None if there is no folder."""
    if folder is None:
        yield None
        return
    # People edit what is exported, and old files beside new ones would be deployed with them.
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(field, f"{folder} is in use. Give {field} a new or empty folder.")
    files: dict[str, str] = {}
    yield files.update
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                field, f"Cannot write in {folder}: {error.strerror}.", "unwritable_file"
            ) from error
        write_output(folder / name, text.encode(), field)


def zipped(files: Mapping[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()
