"""Starts contenders as processes that stay up, so that they can take turns request by request. An idle one sleeps."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from runtime_core.backend.host import default_threads

OUR_SERVER = (sys.executable, "-m", "runtime_core", "serve", "--device", "cpu")


@dataclass(frozen=True)
class Server:
    """A client of a server that is running on this machine."""

    port: int

    @contextlib.contextmanager
    def request(self, path: str, body: dict | str | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if isinstance(body, dict) else body)
            yield connection.getresponse()

    def ask(self, path: str, body: dict) -> dict:
        with self.request(path, body) as response:
            if response.status != 200:
                sys.exit(f"{path} answered {response.status}: {response.read().decode()}")
            return json.load(response)

    def is_healthy(self) -> bool:
        with contextlib.suppress(ConnectionError), self.request("/health") as response:
            return response.status == 200
        return False


@contextlib.contextmanager
def server(*command: object) -> Iterator[Server]:
    """Start a server on a free loopback port, wait until it is healthy, and stop it afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        running = Server(free.getsockname()[1])
    command += ("--host", "127.0.0.1", "--port", running.port, "--threads", default_threads())
    with tempfile.TemporaryFile("w+") as log, _process(command, stdout=log, stderr=log) as process:
        while not running.is_healthy():
            if process.poll() is not None:
                log.seek(0)
                sys.exit(f"{command[0]} failed:\n{log.read()[-2000:]}")
            time.sleep(0.1)
        yield running


@contextlib.contextmanager
def piped(*command: object) -> Iterator[Callable[[dict], dict]]:
    """Start a program that answers each line of JSON with another, and yield a function that asks it.

    The program must first print one line of JSON, to say that it is ready.
    """
    with _process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def answer() -> dict:
            line = next((line for line in process.stdout if line.startswith("{")), None)
            return json.loads(line) if line else sys.exit(f"{command[1]} failed")

        def ask(job: dict) -> dict:
            print(json.dumps(job), file=process.stdin, flush=True)
            return answer()

        answer()
        yield ask


def take_turns(commands: Sequence[Sequence[object]], turns: int, number: int) -> list[list[dict[str, float]]]:
    """Run round `number`: start each program afresh, ask them in rotating order, and return each one's answers.

    A shared machine changes its speed within seconds, so short turns give far narrower intervals than whole runs.
    """

    def rotated(by: int) -> list[int]:
        return [(by + index) % len(commands) for index in range(len(commands))]

    answers: list[list[dict[str, float]]] = [[] for _ in commands]
    with contextlib.ExitStack() as stack:
        ask = {side: stack.enter_context(piped(*commands[side])) for side in rotated(number)}
        for turn in range(turns):
            for side in rotated(number + turn):
                time.sleep(0.05)  # until the last one's threads have stopped spinning
                answers[side].append(ask[side]({"seed": turn}))
    return answers


@contextlib.contextmanager
def _process(command: tuple[object, ...], **streams: object) -> Iterator[subprocess.Popen]:
    environment = os.environ | {"CI": "true"}  # or GenAI's `import openvino` reports usage
    with subprocess.Popen(list(map(str, command)), text=True, env=environment, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()
