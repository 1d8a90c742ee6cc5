"""Silent connections cannot keep others out, and every request leaves a line in the log."""

import contextlib
import re
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.servers import in_a_process, until

IMPATIENT = """
import runpy, runtime_core.server.connections
runtime_core.server.connections.HEADER_SECONDS = 4
runpy.run_module("runtime_core", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lowers another process's limit of open files")
def test_silent_connections_time_out_when_they_have_used_up_the_descriptors(tiny):
    flags = ("--device", "numpy", "-t", 1)
    with in_a_process(tiny, *flags, program=("-c", IMPATIENT)) as server, contextlib.ExitStack() as stack:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
        address = urlsplit(server.url).hostname, urlsplit(server.url).port
        silent = [stack.enter_context(socket.create_connection(address, timeout=100)) for _ in range(300)]
        silent[1].sendall(b"GET /health HTTP/1.1\r\n")
        assert server.ask("/health").status == 200
        assert [connection.recv(1) for connection in silent[:2]] == [b"", b""]
        log = server.log.read_text()
    assert (log.count("too many files are open"), "Traceback" in log) == (1, False)


def test_a_refused_request_leaves_its_time_route_status_and_cause(server):
    server.ask("/v1/completions", {"prompt": "a", "top_p": 7})
    server.ask("/no%0Aroute")
    line = r"\d\d:\d\d:\d\d POST '/v1/completions' 400 in [\d.]+ s: 'top_p is 7"
    until(lambda: re.search(line, text := server.log.read_text()) and r"GET '/no\nroute' 404" in text, seconds=10)
