"""Which MLflow store is meant, and the one door to it.

A server decides where artifacts go. With SQLite they go in ``artifacts/`` beside the database, and with
another database in ``$GPUCAST_HOME/mlflow/artifacts``.
"""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpucast_data.io.extras import require
from gpucast_data.io.home import home
from gpucast_data.schema.errors import GpucastError, InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Each holds unless the user has set it.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Or the working folder's pyproject.toml and uv.lock would be copied into each model.
    "MLFLOW_UV_AUTO_DETECT": "false",
}
# MLflow's own retries take minutes to give up on a mistyped address.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_LONGEST_CAUSE = 400

# Parts of MLflow read the store's address from the environment alone, which all threads share.
_environment_lock = threading.RLock()


@dataclass(frozen=True)
class Store:
    uri: str

    @classmethod
    def embedded(cls) -> "Store":
        # SQLAlchemy decodes these three in a path.
        path = re.sub("[%?#]", lambda found: f"%{ord(found[0]):X}", _own_folder().as_posix())
        return cls(f"sqlite:///{path}/mlflow.db")

    @classmethod
    def named(cls, uri: str | None = None) -> "Store":
        """``uri``, else $MLFLOW_TRACKING_URI (``mlflow.set_tracking_uri`` sets it), else the embedded."""
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
        return cls(uri) if uri else cls.embedded()

    def __str__(self) -> str:
        return _without_passwords(self.uri)

    @property
    def is_database(self) -> bool:
        """Whether this process opens the database itself, with no server to say where artifacts go."""
        return re.split("[+:]", self.uri)[0] in _DATABASES

    @property
    def sqlite_file(self) -> Path | None:
        from sqlalchemy import make_url

        return Path(make_url(self.uri).database or "").resolve() if self.uri.startswith("sqlite") else None

    @property
    def artifacts_uri(self) -> str:
        """For a database. MLflow's default is the working directory."""
        file = self.sqlite_file
        return ((file.parent if file else _own_folder()) / "artifacts").as_uri()


@contextmanager
def connected(
    store: Store, doing: str, *, create: bool = False, patient: bool = False
) -> Iterator["MlflowClient"]:
    """Point MLflow at ``store`` for the block. A failure in it becomes "Cannot <doing> at <store>: cause"."""
    require(["mlflow", "sqlalchemy"], "train", "MLflow tracking")
    defaults = QUIET if patient else QUIET | _IMPATIENT
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    with _environment(unset | {"MLFLOW_TRACKING_URI": store.uri}):
        try:
            if store.is_database:
                _try_database(store, create)
            from mlflow import MlflowClient

            yield MlflowClient()
        except GpucastError:
            raise
        except Exception as error:  # The store's drivers (HTTP, SQL, S3 and so on) share no narrower type.
            raise GpucastError(f"Cannot {doing} at {store}: {_cause(error)}") from error


def pointed_at(uri: str | None) -> AbstractContextManager[None]:
    """Make ``uri``, if given, the store in which models:/ and runs:/ URIs are looked up for the block."""
    return _environment({"MLFLOW_TRACKING_URI": uri} if uri else {})


def _try_database(store: Store, create: bool) -> None:
    """MLflow would create a mistyped SQLite file, and retry an unreachable database for minutes."""
    from sqlalchemy import NullPool, create_engine

    if (file := store.sqlite_file) and not file.exists():
        if not create:
            raise InputError(
                "tracking_uri",
                f"There are no MLflow runs in {file}. Run `gpucast train` first, or name another store in "
                "MLFLOW_TRACKING_URI.",
            )
        file.parent.mkdir(parents=True, exist_ok=True)
    create_engine(store.uri, poolclass=NullPool).connect().close()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                os.environ.pop(name, None)
            os.environ.update(before)


def _own_folder() -> Path:
    return home().resolve() / "mlflow"


def _cause(error: BaseException) -> str:
    """The system's own words for a failed connection, which MLflow buries under three wrappers."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ConnectionError | TimeoutError):
            return f"{inner.strerror or inner}."
        inner = inner.__cause__ or inner.__context__
    text = _without_passwords(str(error)).strip().partition("\n")[0] or type(error).__name__
    return f"{text[:_LONGEST_CAUSE].rstrip('. ')}."


def _without_passwords(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):\S*@", r"\1:***@", text)
