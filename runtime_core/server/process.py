"""Serves one model or several from this process, until a signal comes."""

import asyncio
import ipaddress
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from runtime_core import LLM, OptionError
from runtime_core.options import defaults
from runtime_core.server.app import create_app
from runtime_core.server.connections import LoopErrors, TimedProtocol
from runtime_core.server.models import Models
from runtime_core.server.service import Service
from runtime_core.server.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # after the drain's deadline, so that the errors reach their clients


def serve(
    load: Callable[[], LLM],
    settings: Settings,
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    source: str | os.PathLike[str] | None = None,
) -> None:
    """Serve the model that `load` makes from `source`, until SIGINT or SIGTERM. Call this from the main thread."""
    service = Service(None, settings, source=source)

    @contextmanager
    def loaded() -> Iterator[str]:
        with load() as service.model:
            yield f"{settings.name} on {service.model.device}"

    run(create_app(service), loaded(), service.drain, settings, host, port)


def serve_models(models: Models, *, host: str = defaults.HOST, port: int = defaults.PORT) -> None:
    """Serve these models until SIGINT or SIGTERM, and then close them. Call this from the main thread."""
    with models:
        run(create_app(models), nullcontext(", ".join(models.services)), models.drain, models.settings, host, port)


def run(
    app: ASGIApp,
    loaded: AbstractContextManager[str],
    drain: Callable[[float], None],
    settings: Settings,
    host: str,
    port: int,
) -> None:
    """Serve `app` until a signal comes. Entering `loaded` loads the model, and says for the log what is served.

    The port is opened first, so that one in use fails at once, and /health answers 503 while the model loads.
    """
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        http=TimedProtocol,  # on h11: httptools loses the body of a request that offers HTTP/2, as Java's does
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep a connection, so that none is closed as they use it
    )
    server = _Server(config)

    def stop(*signal_and_frame: object) -> None:
        seconds = 0 if server.should_exit else settings.drain_seconds  # a second signal does not wait
        drain(seconds)
        server.deadline = time.monotonic() + seconds + _GRACE_SECONDS
        server.should_exit = True

    with listen(host, port, settings) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="runtime-core server", daemon=True)
        url = url_of(listener)
        thread.start()
        try:
            with loaded as served:
                earlier = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
                page = _page_of(listener)
                log.info("serving %s at %s (to chat, open %s in a browser)", served, url, page)
                if settings.open_page:  # in a thread, since a browser's command may not return
                    threading.Thread(target=_open, args=(page,), name="runtime-core browser", daemon=True).start()
                while thread.is_alive():
                    thread.join(0.5)  # Windows delivers no signal during an endless wait
                for number, handler in earlier.items():
                    signal.signal(number, handler)
        finally:
            stop()
            thread.join()


class _Server(uvicorn.Server):
    """A Uvicorn server that drops the connections which are still open at `deadline`.

    Uvicorn's own shutdown timeout cannot be shortened by a second signal, and logs a traceback for each connection.
    """

    deadline = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(LoopErrors())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done():
            await asyncio.wait([closing], timeout=0.1)
            if time.monotonic() > self.deadline:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await closing


def listen(host: str, port: int, settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}:{port} ({error})", remedy="give another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if not (settings.api_keys or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("whoever can reach %s can use the model; guard it with --api-key", url_of(listener))
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _page_of(listener: socket.socket) -> str:
    """A browser cannot go to the address that stands for every interface."""
    return url_of(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:") + "/"


def _open(page: str) -> None:
    import webbrowser

    if not webbrowser.open(page):
        log.warning("no browser could be started; open %s yourself", page)
