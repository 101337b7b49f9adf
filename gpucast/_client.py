"""``gpucast.Client``."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self, cast, overload

from gpucast._display import displayed, displayed_list
from gpucast_data.io.json_text import plain_data
from gpucast_data.schema.errors import GpucastError, InputError, shown

if TYPE_CHECKING:
    import httpx2

    from gpucast._answer_types import AnyAnswer
    from gpucast_data.schema.answers import ErrorAnswer
    from gpucast_planner.answers import plans, purchases, searches
    from gpucast_planner.answers.rankings import Ranking
    from gpucast_service.routes.observations import DriftReport, Receipt

_ITEMS_A_REQUEST = 10_000
_WORTH_RETRYING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_FIRST_WAIT_S = 0.25
_LONGEST_WAIT_S = 30


class ServiceError(GpucastError):
    """The service could not be reached, or refused for a reason other than a bad value.

    ``status`` is the HTTP status, or None if no answer came. ``request_id`` finds it in the service's log.
    ``code`` is the kind of failure, as ``docs/service.md`` lists them.
    """

    def __init__(
        self, message: str, status: int | None = None, request_id: str | None = None, code: str = "no_answer"
    ) -> None:
        super().__init__(message)
        self.status, self.request_id, self.code = status, request_id, code


class Client:
    """Calls a running ``gpucast serve``. Safe to share between threads.

    Parameters
    ----------
    url
        Where the service listens.
    token
        A bearer token. By default ``$GPUCAST_TOKEN``, if that is set.
    timeout_s
        The longest wait for an answer.
    retries
        Further tries after a broken connection or a busy service. Every call is safe to repeat.

    A bad value raises :class:`InputError`, as it does locally. Other failures raise :class:`ServiceError`.

    Examples
    --------
    >>> with gpucast.Client("http://127.0.0.1:8000") as client:  # doctest: +SKIP
    ...     client.predict({"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 4096, "k": 4096})["bound"]
    'compute'
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        token: str | None = None,
        timeout_s: float = 300,
        retries: int = 2,
    ) -> None:
        import httpx2

        if not url.lower().startswith(("http://", "https://")):
            raise InputError("url", f"url must be like http://127.0.0.1:8000, got {shown(url)}.")
        token = (token or os.environ.get("GPUCAST_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("token", "token must be one line of ASCII.")
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        try:
            self._http = httpx2.Client(base_url=url, headers=headers, timeout=timeout_s)
        except httpx2.InvalidURL as error:
            raise InputError("url", f"url must be like http://127.0.0.1:8000. {error}") from error
        self._retries = retries

    def predict(self, query: Mapping[str, Any]) -> AnyAnswer:
        """As :func:`gpucast.predict`."""
        return displayed(cast("AnyAnswer", self._call("/v1/predict", query)))

    def predict_many(self, queries: Iterable[Mapping[str, Any]]) -> list[AnyAnswer]:
        """An answer for each query, in order. A bad query gets an error object in its place."""
        return displayed_list(self._call_in_parts("/v1/predict", queries, "queries"))

    def rank(
        self,
        workload: Mapping[str, Any],
        candidates: Sequence[str | Mapping[str, Any]] | Mapping[str, Any] | None = None,
        *,
        objective: str = "runtime",
        prices: Mapping[str, Any] | str | None = None,
        slo: Mapping[str, float] | None = None,
    ) -> Ranking:
        """As :func:`gpucast.rank`."""
        body = {"workload": workload, "candidates": candidates, "objective": objective, "prices": prices}
        return cast("Ranking", self._call("/v1/rank", body | ({"slo": slo} if slo else {})))

    @overload
    def plan(self, kind: Literal["search"], plan: Mapping[str, Any]) -> searches.SearchPlan: ...
    @overload
    def plan(self, kind: Literal["fleet"], plan: Mapping[str, Any]) -> plans.FleetPlan: ...
    @overload
    def plan(self, kind: Literal["replay"], plan: Mapping[str, Any]) -> plans.ReplayPlan: ...
    @overload
    def plan(self, kind: Literal["split"], plan: Mapping[str, Any]) -> plans.SplitPlan: ...
    @overload
    def plan(self, kind: Literal["power"], plan: Mapping[str, Any]) -> plans.PowerPlan: ...
    @overload
    def plan(self, kind: Literal["buy"], plan: Mapping[str, Any]) -> purchases.BuyPlan: ...
    @overload
    def plan(self, kind: Literal["compute"], plan: Mapping[str, Any]) -> purchases.ComputePlan: ...
    @overload
    def plan(self, kind: Literal["sweep"], plan: Mapping[str, Any]) -> plans.SweepPlan: ...
    @overload
    def plan(self, kind: str, plan: Mapping[str, Any]) -> Mapping[str, Any]: ...
    def plan(self, kind: str, plan: Mapping[str, Any]) -> Any:
        """What ``gpucast plan KIND --json`` prints. The plan can name no file."""
        if not kind.isidentifier():
            raise InputError("kind", f"kind must be a word such as 'fleet', got {shown(kind)}.")
        return self._call(f"/v1/plan/{kind}", plan)

    @overload
    def observe(self, observations: Mapping[str, Any]) -> Receipt: ...
    @overload
    def observe(self, observations: Iterable[Mapping[str, Any]]) -> list[Receipt | ErrorAnswer]: ...
    def observe(self, observations: Any) -> Any:
        """Store one ``{"id", "query", "measured"}`` or several, and get a receipt for each."""
        if isinstance(observations, Mapping):
            return self._call("/v1/observations", observations)
        return self._call_in_parts("/v1/observations", observations, "observations")

    def cluster(self, kind: str, request: Mapping[str, Any]) -> Any:
        """What ``gpucast cluster KIND --json`` prints. The request has the files' text, and no path."""
        if not kind.isidentifier():
            raise InputError("kind", f"kind must be a word such as 'report', got {shown(kind)}.")
        return self._call(f"/v1/cluster/{kind}", request)

    def drift(self, days: int | None = None) -> DriftReport:
        """How far the answers were from what was observed."""
        return cast("DriftReport", self._call("/v1/drift", params={} if days is None else {"days": days}))

    def gpus(self) -> list[dict[str, Any]]:
        """The catalogue's spec sheets."""
        return cast(list[dict[str, Any]], self._call("/v1/gpus", params={}))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _call_in_parts(self, path: str, items: Iterable[object], name: str) -> list[Any]:
        if isinstance(items, str | bytes | Mapping) or hasattr(items, "columns"):
            raise InputError(name, f"{name} must be a list of dicts, got a {type(items).__name__}.")
        remaining, answers = iter(items), []
        while part := list(islice(remaining, _ITEMS_A_REQUEST)):
            answers += self._call(path, part)
        return answers

    def _call(self, path: str, body: object = None, params: dict[str, int] | None = None) -> Any:
        """A GET if there are ``params``, even empty ones."""
        import httpx2

        try:
            # encode_json would send a NaN as null, which the service takes for an absent field.
            method, content = (
                ("POST", json.dumps(body, default=plain_data)) if params is None else ("GET", None)
            )
        except TypeError as error:
            raise InputError("body", str(error)) from error
        tries = 0
        while True:
            wait_s, is_last = _FIRST_WAIT_S * 2**tries, tries >= self._retries
            try:
                response = self._http.request(method, path, content=content, params=params)
            except httpx2.RequestError as error:
                if is_last or isinstance(error, httpx2.TimeoutException):
                    place = self._http.base_url.copy_with(userinfo=b"")
                    raise ServiceError(f"No answer from gpucast at {place}: {error}") from error
            else:
                if is_last or response.status_code not in _WORTH_RETRYING:
                    return _answer_in(response)
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait_s = int(asked)
            time.sleep(min(wait_s, _LONGEST_WAIT_S))
            tries += 1


def _answer_in(response: httpx2.Response) -> Any:
    status, request_id = response.status_code, response.headers.get("X-Request-Id")
    try:
        body = response.json()
        if response.is_success:
            return body
        detail = body["error"]
        field, message, code = detail["field"], detail["message"], detail.get("code", GpucastError.code)
    except (ValueError, LookupError, TypeError) as error:
        message = f"Status {status} came with an answer that is not gpucast's: {shown(response.text)}"
        raise ServiceError(message, status, request_id, "unreadable_answer") from error
    if status == HTTPStatus.BAD_REQUEST:
        raise InputError(field, message, code)
    raise ServiceError(message, status, request_id, code)
