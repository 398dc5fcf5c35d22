"""Keeps other sites' pages, in the browser of anyone who can reach the server, away from it."""

import ipaddress
import re
import socket
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.websockets import WebSocketClose

from sglang_cohere import settings
from sglang_cohere.host.scheduler.listening import is_loopback

# Desktop programs and editors show their own pages under these. Ollama allows the same.
_PROGRAM_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")
# No public DNS server answers for these. One is host.docker.internal.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")
_ORIGIN = re.compile(r"([^:/]+)://([^/]*)")


class OriginGuard:
    """ASGI middleware. It refuses the request itself, since CORS would only hide the reply."""

    def __init__(self, app: Any, is_on_loopback: bool) -> None:
        self._app = app
        self._is_on_loopback = is_on_loopback
        self._origins = _listed_origins()
        sites = [one for one in self._origins if one == "*" or one.startswith("http")]
        self._names = [_name_of(site.rpartition("://")[2]) for site in sites]
        self._names += ["localhost", socket.gethostname().lower()]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and (refused := self._refused(Headers(scope=scope))):
            message = (
                f"This server has no API key, so it refuses {refused}. Start it with --api-key, "
                f"or list the origin in {settings.ORIGINS.name}."
            )
            refusal = JSONResponse({"object": "error", "message": message}, 403)
            answer = refusal if scope["type"] == "http" else WebSocketClose(1008)
        await answer(scope, receive, send)

    def _refused(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if self._is_on_loopback and host and not self._is_own_name(_name_of(host)):
            # A site can point its own name at 127.0.0.1, and its pages then count as ours.
            return f"requests for the host {host}"
        if (origin := headers.get("origin")) is not None:
            return None if self._allows(origin.lower(), host) else f"pages from {origin}"
        # A link or an image sends no origin, and some routes act on a GET.
        is_foreign = headers.get("sec-fetch-site") == "cross-site"
        if is_foreign and headers.get("sec-fetch-mode") != "cors" and "*" not in self._origins:
            return "links and images on other sites"
        return None

    def _is_own_name(self, name: str) -> bool:
        return _is_address(name) or name.endswith(_PRIVATE_DOMAINS) or _matches(name, self._names)

    def _allows(self, origin: str, host: str) -> bool:
        if _matches(origin, self._origins):
            return True
        if not (parts := _ORIGIN.fullmatch(origin)):
            return False
        scheme, place = parts.groups()
        name = _name_of(place)
        is_our_page = place == host and _is_address(name)
        is_local = is_loopback(name) or name == "0.0.0.0" or name.endswith(".localhost")
        return scheme in _PROGRAM_SCHEMES or is_our_page or is_local


def _listed_origins() -> list[str]:
    entries = settings.ORIGINS.text().lower().split(",")
    origins = [entry.strip().removesuffix("/") for entry in entries if entry.strip()]
    for origin in origins:
        if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
            raise ValueError(
                f"{settings.ORIGINS.name} holds {origin!r}, which is not an origin. Write each "
                "as https://example.com or http://example.com:8080, with commas between them."
            )
    return origins


def _matches(text: str, patterns: list[str]) -> bool:
    return any(re.fullmatch(re.escape(one).replace(r"\*", ".*"), text) for one in patterns)


def _name_of(place: str) -> str:
    """Drops the port, and the brackets of an IPv6 address."""
    return re.sub(r":(\d*|\*)$", "", place).strip("[]")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
