"""Checks a request before it is parsed: its origin, its API key, and its body's size and depth."""

import contextlib
import hmac
import ipaddress
import os
import re
from urllib.parse import urlsplit

import anyio.to_thread
import numpy as np
import pydantic_core
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime_core.server.failures import Failure
from runtime_core.server.settings import Settings

MAX_NESTING = 64
MAX_CONTAINERS = 100_000  # lists and objects; millions would hold the event loop for seconds
MAX_MEMBERS = 300_000  # of all objects, for the same reason; enough for a bias on each token of any vocabulary
BODY_SECONDS = 120
_ROOM_WITH_IMAGES = 8  # times `max_body_bytes`
_CHAT_ROUTES = (
    "/chat/completions",
    "/responses",
    "/messages",
    "/count_tokens",
    "/apply-template",
    "/chat",
    "/generate",
)
# An image in a data URL, in Anthropic's form, or in Ollama's: bare base64 that begins as PNG, JPEG, WebP or GIF does.
_IMAGE = re.compile(rb'(?:;base64,|"data"\s*:\s*"|"(?=iVBORw0KGgo|/9j/|UklGR|R0lGOD))([^"]*)')
_LARGE_BYTES = 2**19
_DISCARD_SECONDS = 10
_OPEN_PATHS = ("/", "/health", "/v1/health")
_ALL_BUT_STRUCTURE = bytes({*range(256)} - {*b'"[]{}:'})


class Guard:
    """The middleware that makes these checks. It is plain ASGI, since `BaseHTTPMiddleware` hides disconnects."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_origin(request.headers)
            if scope["path"].removeprefix(scope.get("root_path", "")) not in _OPEN_PATHS:
                self._check_key(request.headers)
            with anyio.fail_after(BODY_SECONDS):
                body = await self._read(request)
            if request.method == "POST" and len(body) > _LARGE_BYTES:  # so that others get a turn before it is parsed
                await anyio.to_thread.run_sync(_check_json, body)
            elif request.method == "POST":
                _check_json(body)
        except Failure as failure:
            return await _refuse(failure, request, send)
        except TimeoutError:
            return await _refuse(
                Failure(408, f"the body took over {BODY_SECONDS} s", remedy="send it again"), request, send
            )
        except ClientDisconnect:
            return None
        # As in llama-server, a body is JSON whatever its header says, since `curl -d` calls it a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app({**scope, "method": "GET"} if request.method == "HEAD" else scope, replay, send)

    def _check_origin(self, headers: Headers) -> None:
        """Refuse a request from another site's page, since a browser sends some without a CORS preflight.

        Any site can point its own host name at this server (DNS rebinding). So an origin that equals the Host header is
        trusted only if it is localhost or an IP address, or if the server has an API key.
        """
        origin = headers.get("origin")
        allowed = self._settings.allowed_origins
        if origin is None or origin in allowed or "*" in allowed:
            return
        with contextlib.suppress(ValueError):
            url = urlsplit(origin)
            if url.netloc == headers.get("host") and (
                self._settings.api_keys or url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "")
            ):
                return
        raise Failure(403, f"pages from {origin:.100} may not use this server", remedy="start it with --allow-origin")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        keys = [os.fsencode(key.strip()) for key in self._settings.api_keys]
        if keys and not any(hmac.compare_digest(each.encode("latin-1"), key) for each in given for key in keys):
            remedy = "send it as 'Authorization: Bearer KEY'"
            failure = Failure(401, "the API key is missing or wrong", remedy=remedy, code="invalid_api_key")
            failure.headers["WWW-Authenticate"] = "Bearer"
            raise failure

    async def _read(self, request: Request) -> bytes:
        """Images do not count against `max_body_bytes`, since they cost little to parse. They have a wider limit."""
        most = self._settings.max_body_bytes
        in_all = most * (_ROOM_WITH_IMAGES if request.scope["path"].endswith(_CHAT_ROUTES) else 1)
        cause = f"the body has more than {most} bytes" + f", or with its images {in_all}" * (in_all > most)
        too_large = Failure(413, cause, remedy="send less, or raise --max-body-bytes")
        if float(request.headers.get("content-length", 0)) > in_all:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            is_first_beyond = len(body) <= most < len(body) + len(piece)
            body += piece
            if len(body) > in_all or (is_first_beyond and not _IMAGE.search(body)):
                raise too_large
        if len(body) > most and await anyio.to_thread.run_sync(_bytes_beside_images, body) > most:
            raise too_large
        return bytes(body).removeprefix(b"\xef\xbb\xbf")  # a byte-order mark, which Windows editors put in files


async def _refuse(failure: Failure, request: Request, send: Send) -> None:
    """Send the refusal at once, and then read and discard the rest of the request's body.

    Closing a connection with unread data would reset it, and the client could lose the reply.
    """
    response = failure.response(request.scope)
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with anyio.move_on_after(_DISCARD_SECONDS), contextlib.suppress(ClientDisconnect, RuntimeError):  # already read
        async for _ in request.stream():
            pass
    await send({"type": "http.response.body"})


def _bytes_beside_images(body: bytearray) -> int:
    return len(body) - sum(image.end(1) - image.start(1) for image in _IMAGE.finditer(body))


def _check_json(body: bytes) -> None:
    depth, containers, members = _structure(body)
    if depth > MAX_NESTING:
        raise Failure(400, f"the body is nested more than {MAX_NESTING} deep", remedy="flatten it")
    if containers > MAX_CONTAINERS:
        raise Failure(400, f"the body has more than {MAX_CONTAINERS} lists and objects", remedy="send less")
    if members > MAX_MEMBERS:
        raise Failure(400, f"the body's objects have more than {MAX_MEMBERS} keys", remedy="send less")
    try:  # FastAPI's parser lets half a surrogate pair through
        pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Failure(400, f"the body is not JSON in UTF-8 ({error})", remedy="correct it") from None


def _structure(body: bytes) -> tuple[int, int, int]:
    """Return how deep the JSON's lists and objects nest, their number and that of their keys, without parsing it."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    in_string = is_quote | np.logical_xor.accumulate(is_quote)
    outside = marks[~in_string]
    brackets = outside[outside != ord(":")]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    depths = (2 * opens.astype(np.int8) - 1).cumsum(dtype=np.int32)  # +1 for each opening, -1 for each closing
    return int(depths.max(initial=0)), int(opens.sum()), len(outside) - len(brackets)
