"""Range queries to the Prometheus server that the user names. No other address is reached."""

import math
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2
import msgspec
import numpy as np

from gpucast_data.io.formatting import MIB, size_limit
from gpucast_data.readers.cluster.job_columns import Floats
from gpucast_data.readers.cluster.metrics import QueryAnswer, SampleStore
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.schema.progress import Progress

TOKEN_VARIABLE = "GPUCAST_PROMETHEUS_TOKEN"
# Prometheus refuses more than 11,000 points of a series, and looks back 5 minutes for a sample.
_PAGE_POINTS, _LOOKBACK_S = 10_000, 300
_PAGE_SAMPLES = 500_000
_FINEST_STEP_S = 15
_COARSE_POINTS = 48
_TIMEOUT_S = 150
_MAX_ANSWER_BYTES = 256 * MIB


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """The metrics to ask for, by what stands for all the samples of a step."""

    signs: tuple[str, ...]
    """Every GPU or server has one of these."""
    samples: int
    """About how many to take of each metric."""
    means: tuple[str, ...] = ()
    peaks: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    coarse: tuple[str, ...] = ()
    """Those with many series, of which only the totals matter."""


class _PageTooLargeError(Exception):
    pass


class Prometheus:
    def __init__(self, address: str, store: SampleStore) -> None:
        try:
            url = httpx2.URL(address if "://" in address else f"http://{address}")
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("prometheus", "prometheus must be an address such as http://localhost:9090.")
        base = url.path.rstrip("/")
        for page in ("/graph", "/query", "/query_range", "/api/v1"):  # As it was copied from a browser.
            base = base.removesuffix(page)
        self._url = url.copy_with(path=f"{base}/api/v1/query_range", query=None, fragment=None)
        self.name = f"{url.scheme}://{url.netloc.decode()}{base}"
        """With no password."""
        self._store = store
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("prometheus", f"{TOKEN_VARIABLE} has a character that no token has.")
        # A proxy from the environment, like a redirect, is an address that the user did not give.
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            follow_redirects=False,
            trust_env=False,
            verify=ssl.create_default_context(),
            timeout=httpx2.Timeout(_TIMEOUT_S, connect=10),
        )

    def close(self) -> None:
        self._client.close()

    def fetch(self, exporter: Exporter, start_s: float, end_s: float, progress: Progress) -> bool:
        """Add its metrics to the store. False if the server has none in that time."""
        counting = " or ".join(f"count({name})" for name in exporter.signs)
        counts = [rows for _, rows in self._paged(counting, start_s, end_s, _LOOKBACK_S, _PAGE_POINTS)]
        if not counts:
            return False
        times_s, series = np.concatenate(counts).T
        start_s, end_s = max(start_s, times_s.min() - _LOOKBACK_S), times_s.max()
        step_s = _FINEST_STEP_S * math.ceil(
            (end_s - start_s + 1) * series.max() / exporter.samples / _FINEST_STEP_S
        )
        if step_s > 2 * _FINEST_STEP_S:  # In step with the scrapes, or counters would seem to grow unevenly.
            step_s = 60 * math.ceil(step_s / 60)
        points = int(np.clip(_PAGE_SAMPLES // series.max(), 1, _PAGE_POINTS))
        coarse_s = step_s * math.ceil((end_s - start_s + 1) / _COARSE_POINTS / step_s)
        queries = [
            *((name, "avg", step_s) for name in exporter.means),
            *((name, "max", step_s) for name in exporter.peaks),
            *((name, "last", step_s) for name in exporter.counters),
            *((name, "last", coarse_s) for name in exporter.coarse),
        ]
        for done, (name, function, each_s) in enumerate(queries):
            progress("Asking Prometheus", done, len(queries))
            query = f"{function}_over_time({name}[{each_s}s])"
            for labels, rows in self._paged(query, start_s, end_s, each_s, points):
                if function != "last":  # It stands for the whole step, and not for its end.
                    rows[:, 0] -= each_s / 2
                self._store.add(name, labels, rows)
        return True

    def _paged(
        self, query: str, start_s: float, end_s: float, step_s: int, points: int
    ) -> Iterator[tuple[dict[str, str], Floats]]:
        """The last point is at ``end_s``. A page that the server finds too large is halved."""
        end_s = math.ceil(end_s)
        at_s = end_s - (end_s - math.floor(start_s)) // step_s * step_s
        while at_s <= end_s:
            last_s = min(at_s + (points - 1) * step_s, end_s)
            try:
                yield from self._ask(query, at_s, last_s, step_s).samples()
                at_s = int(last_s) + step_s
            except _PageTooLargeError as error:
                if last_s == at_s:
                    raise self._error(
                        f"refuses even one point of {query}: {error}. Give fewer days"
                    ) from error
                points = int(last_s - at_s) // step_s // 2 + 1
            except ValueError as error:
                if isinstance(error, InputError):
                    raise
                raise self._error("answered with a value that is not a number") from error

    def _ask(self, query: str, start_s: float, end_s: float, step_s: int) -> QueryAnswer:
        parameters = {"query": query, "start": f"{start_s:.0f}", "end": f"{end_s:.0f}", "step": str(step_s)}
        body = bytearray()
        try:
            with self._client.stream("GET", self._url, params=parameters) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > _MAX_ANSWER_BYTES:
                        raise _PageTooLargeError(f"the answer is over {size_limit(_MAX_ANSWER_BYTES)}")
        except (httpx2.HTTPError, UnicodeError) as error:
            raise self._error(f"cannot be reached: {str(error).rstrip('.') or 'it timed out'}") from error
        status = response.status_code
        if 300 <= status < 400:
            target = response.headers.get("location", "")[:200]
            raise self._error(f"redirects to {target}, which is not followed. Give the server's own address")
        if status in (401, 403):
            raise self._error(
                f"refused access. Put a user and password in its address, or a token in {TOKEN_VARIABLE}"
            )
        try:
            answer = msgspec.json.decode(body, type=QueryAnswer)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._error(
                f"answered with status {status}, and not as Prometheus does. Check the address"
            ) from error
        if answer.status != "success":
            # Too many samples, too many points, or too slow.
            if status in (400, 422, 503):
                raise _PageTooLargeError(answer.error[:300])
            raise self._error(f"answered: {answer.error[:300]}")
        self._store.notices += [
            Notice("metrics_partial", f"Prometheus warns: {it[:300]}") for it in answer.warnings
        ]
        return answer

    def _error(self, fault: str) -> InputError:
        return InputError("prometheus", f"{self.name} {fault}.", "unreachable")
