"""Who may call what, from which site's page, and how often.

``Sec-Fetch-Site`` says whether a POST came from another origin, or else ``Origin`` must match ``Host`` or
``X-Forwarded-Host``. Tokens have no option, as anyone on the machine can read a command line.
"""

import hashlib
import ipaddress
import re
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import urlsplit
from wsgiref.types import WSGIEnvironment

from flask import request

from gpucast_data.schema.errors import InputError, shown
from gpucast_service.problems import RequestError
from gpucast_service.settings import ServiceSettings

Scope = Literal["read", "write"]

OPENABLE = {
    "kubernetes": ("/v1/kubernetes/",),
    # A service with one deployment also has llm-d's routes at its root.
    "llm-d": ("/llm-d/", "/predict", "/add_training_data_bulk", "/status", "/model/download/info"),
    "metrics": ("/metrics",),
}
"""How the routes begin whose callers may be unable to send a token."""

# No public name server answers for these.
_LOCAL_NAMES = ("localhost", "host.docker.internal")
_PROBES = ("/healthz", "/readyz")
_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,}")


def scope_of(method: str, route: str) -> Scope | None:
    """By the route that matched, never the raw path: several spellings of a path reach one route."""
    if route == "/" or route in _PROBES or route.startswith("/static/"):
        return None
    stores = route == "/v1/observations" or route.endswith("/add_training_data_bulk")
    return "write" if method == "POST" and stores else "read"


def address_of(settings: ServiceSettings) -> tuple[socket.AddressFamily, Any]:
    """Where the service listens, as a socket takes it."""
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        message = f"Cannot resolve --host {shown(settings.host)}. Give an IP address."
        raise InputError("host", message) from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def check_exposure(settings: ServiceSettings, address: str) -> None:
    guarded = settings.read_tokens or settings.write_tokens
    if not (guarded or settings.allow_unauthenticated or ipaddress.ip_address(address).is_loopback):
        raise InputError(
            "host",
            f"Anyone who can reach {address} could use the service and write to it. Set GPUCAST_READ_TOKENS "
            "and GPUCAST_WRITE_TOKENS, or pass --allow-unauthenticated.",
        )


class AccessControl:
    def __init__(self, settings: ServiceSettings) -> None:
        if unknown := [name for name in settings.open_routes if name not in OPENABLE]:
            raise InputError("open", f"--open takes {', '.join(OPENABLE)}, got {shown(unknown[0])}.")
        self._open = tuple(start for name in settings.open_routes for start in OPENABLE[name])
        self._hosts = frozenset(map(_name_in, (settings.host, *settings.allowed_hosts)))
        if not settings.allowed_hosts and not ipaddress.ip_address(address_of(settings)[1][0]).is_loopback:
            self._hosts = frozenset()
        self._rate = _RateLimit(settings.rate_limit_rps)
        self._scopes: dict[bytes, set[str]] = {}
        for scope, tokens in (("read", settings.read_tokens), ("write", settings.write_tokens)):
            for token in tokens:
                _check_token(token, f"GPUCAST_{scope.upper()}_TOKENS")
                self._scopes.setdefault(_digest(token), set()).add(scope)

    def admit(self) -> None:
        """Raise a RequestError unless the current request may go on."""
        route, environ = rule.rule if (rule := request.url_rule) else None, request.environ
        scope = scope_of(environ["REQUEST_METHOD"], route) if route else "read"
        is_open = route and route.startswith(self._open)
        # Where a token is needed, another site's page can do nothing, and a proxy may pass on any name.
        if self._hosts and (is_open or not self._scopes):
            _check_host(environ, self._hosts)
        if scope is None:
            return
        if environ["REQUEST_METHOD"] == "POST":
            _check_origin(environ)
        guarded = self._scopes and not is_open
        self._rate.count(self._token_holder(scope, environ) if guarded else environ.get("REMOTE_ADDR"))

    def _token_holder(self, scope: Scope, environ: WSGIEnvironment) -> bytes:
        scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        if scheme.lower() != "bearer":
            message = f"Send a token with the {scope} scope, as 'Authorization: Bearer TOKEN'."
            raise _denied(401, message, "missing_token")
        holder = _digest(token.strip())
        if holder not in self._scopes:
            raise _denied(401, "The token is not known.", "unknown_token", ', error="invalid_token"')
        if scope not in self._scopes[holder]:
            message = f"This route needs a token with the {scope} scope."
            challenge = f', error="insufficient_scope", scope="{scope}"'
            raise _denied(403, message, "missing_scope", challenge)
        return holder


class _RateLimit:
    """Counts start again each second, so a crowd of callers leaves nothing behind."""

    def __init__(self, most_rps: int) -> None:
        self._most_rps = most_rps
        self._second = 0
        self._counts: Counter[object] = Counter()
        self._lock = threading.Lock()

    def count(self, caller: object) -> None:
        with self._lock:
            if (second := int(time.monotonic())) != self._second:
                self._second, self._counts = second, Counter()
            self._counts[caller] = count = self._counts[caller] + 1
        if 0 < self._most_rps < count:
            message = f"A caller may send {self._most_rps:,} requests a second. Send queries as lists."
            raise RequestError(429, "request", message, "rate_limited", {"Retry-After": "1"})


def _check_host(environ: WSGIEnvironment, allowed: frozenset[str]) -> None:
    """A site can point its own name at 127.0.0.1, and its page may then read and write as ours does."""
    if not _is_ours(host := environ.get("HTTP_HOST", ""), allowed):
        message = f"This service does not answer to {shown(host)}. If that is its name, add --allow-host."
        raise RequestError(403, "host", message, "unknown_host")


def _check_origin(environ: WSGIEnvironment) -> None:
    """Any Content-Type is taken, so a browser posts here for any page without asking first."""
    # Browsers send this header over HTTPS and to loopback. It stays true behind a proxy that rewrites Host.
    if site := environ.get("HTTP_SEC_FETCH_SITE"):
        is_ours = site in ("same-origin", "none")
    elif origin := environ.get("HTTP_ORIGIN"):
        # Another site's page cannot set either X- header, as we grant no CORS preflight.
        hosts = f"{environ.get('HTTP_HOST', '')},{environ.get('HTTP_X_FORWARDED_HOST', '')}"
        is_ours = origin.partition("://")[2].lower() in hosts.lower().replace(",", " ").split()
        is_ours = is_ours or environ.get("HTTP_X_REQUESTED_WITH") == "gpucast"
    else:
        return
    if not is_ours:
        raise RequestError(403, "origin", "A page on another site may not post here.", "other_site")


def _name_in(host: str) -> str:
    """Without a scheme, a port or a last dot."""
    with suppress(ValueError):
        return (urlsplit(host if "://" in host else f"//{host}").hostname or host).removesuffix(".")
    return host


@lru_cache(maxsize=64)
def _is_ours(host: str, allowed: frozenset[str]) -> bool:
    """An address, as Kubernetes' probes send, cannot be pointed elsewhere. Browsers always send a Host."""
    name = _name_in(host)
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return not host or name in _LOCAL_NAMES or name in allowed or name.endswith(".localhost")


def _check_token(token: str, variable: str) -> None:
    if not _TOKEN.fullmatch(token):
        raise InputError(
            variable,
            f"Each token in {variable} must be at least 16 letters, digits or ._~+/=- characters. "
            "`openssl rand -hex 24` makes one.",
        )


def _digest(token: str) -> bytes:
    """Looking up a digest takes no longer for a token that is nearly right."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _denied(status: int, message: str, code: str, challenge: str = "") -> RequestError:
    headers = {"WWW-Authenticate": f'Bearer realm="gpucast"{challenge}'}
    return RequestError(status, "authorization", message, code, headers)
