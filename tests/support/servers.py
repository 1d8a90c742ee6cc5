"""Servers on loopback: a real process as a user starts it, or a thread around a model that the test holds."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn

from runtime_core.server import Models, Service, Settings, create_app
from runtime_core.server.process import listen, url_of


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)

    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.split("\n\n") if line]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log: Path | None = None
    service: Service | Models | None = None

    def send(self, path, body=None, *, method=None, **headers):
        """Returns the connection, with its reply unread."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=100)
        payload = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers)
        return connection

    def ask(self, path, body=None, **options):
        return read(self.send(path, body, **options))

    def client(self, **options):
        import openai

        return openai.OpenAI(**{"base_url": f"{self.url}/v1", "api_key": "unused", "max_retries": 0} | options)


def read(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def until(condition, seconds=100):
    """Its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def in_a_process(model, *flags, env=None, program=("-m", "runtime_core")):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, *program, "serve", model, "--port", 0, *flags]
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
        try:
            found = until(lambda: re.search(r"serving .* at (http\S+)", log.read_text()) or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(found[1], process=process, log=log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextlib.contextmanager
def in_a_thread(llm, **settings):
    with _running(Service(llm, Settings(**settings))) as server:
        yield server


@contextlib.contextmanager
def with_models(sources, options=None, **settings):
    """The same for several models, which the server loads. Its `service` is their `Models`."""
    options = {"device": "numpy", "threads": 1} | (options or {})
    with Models(sources, options, Settings(**settings)) as models, _running(models) as server:
        yield server


@contextlib.contextmanager
def _running(service):
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0, service.settings) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)  # so that a slow reader is soon felt
        url, thread = url_of(listener), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(url, service=service)
        finally:
            server.should_exit = True
            thread.join()
