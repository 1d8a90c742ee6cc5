"""The recipes in deploy/. Their own command lines are run here, with no service manager and no container engine."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from runtime_core.options.defaults import DRAIN_SECONDS
from runtime_core.server.process import _GRACE_SECONDS
from tests.support.servers import Server, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the recipes are for Linux")
slow = pytest.mark.skipif(not os.environ.get("RUNTIME_CORE_TEST_DEPLOYMENT"), reason="run `nox -s deployment`")

ROOT = Path(__file__).parent.parent
KEY = {"authorization": "Bearer a-key"}


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


@pytest.fixture
def unit(tmp_path):
    """The unit's text, with this environment in the place of the installed one."""
    text = (ROOT / "deploy/runtime-core.service").read_text()
    return text.replace("/opt/runtime-core", sys.prefix).replace("%C", str(tmp_path))


@pytest.fixture
def settings():
    """What the recipes leave to their user, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(port), "LLAMA_ARG_THREADS": "1"}


def values(unit, name):
    return re.findall(rf"(?m)^{name}=(.*)", unit)


def pairs(lines):
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line))


def instructions():
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"(?m)^([A-Z]+) (.*)", text)


def arguments_of(name):
    return [arguments for instruction, arguments in instructions() if instruction == name]


@contextlib.contextmanager
def started(command, variables):
    inherited = {name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"}
    with subprocess.Popen(command, env=inherited | variables) as process:
        try:
            yield Server(f"http://127.0.0.1:{variables['LLAMA_ARG_PORT']}", process=process)
        finally:
            process.terminate()


@contextlib.contextmanager
def started_as_the_unit(unit, settings, folder):
    """Yields the server, and a function that runs ExecStartPost and returns its status."""
    (folder / values(unit, "LoadCredential")[0].partition(":")[0]).write_text("a-key\n")
    variables = pairs(values(unit, "Environment")) | settings | {"CREDENTIALS_DIRECTORY": str(folder)}

    def command(name):
        words = shlex.split(values(unit, name)[0])
        return [re.sub(r"\$\$|\$\{(\w+)\}", lambda match: variables[match[1]] if match[1] else "$", x) for x in words]

    with started(command("ExecStart"), variables) as server:
        after = os.environ | variables | {"MAINPID": str(server.process.pid)}
        yield server, lambda: subprocess.call(command("ExecStartPost"), env=after, timeout=300)


def assert_guarded_and_drained(server):
    ask = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "stream": True}
    assert server.ask("/v1/completions", ask).status == 401
    with contextlib.closing(server.send("/v1/completions", ask, **KEY)) as connection:
        response = connection.getresponse()
        server.process.terminate()
        assert re.search(rb'"finish_reason": ?"length"', response.read())
    assert server.process.wait(60) == 0


@needs("systemd-analyze")
def test_systemd_has_no_complaint(unit, tmp_path):
    (path := tmp_path / "runtime-core.service").write_text(unit)
    verified = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (verified.returncode, re.findall(".*runtime-core.*", verified.stderr)) == (0, [])


def test_both_recipes_outwait_the_drain(unit):
    docs = (ROOT / "docs/deployment.md").read_text()
    timeouts = [*values(unit, "TimeoutStopSec"), re.search(r"--stop-timeout (\d+)", docs)[1]]
    assert [int(seconds) > DRAIN_SECONDS + _GRACE_SECONDS for seconds in timeouts] == [True, True]


@needs("curl")
def test_the_unit_starts_and_stops(unit, settings, tiny, tmp_path):
    settings |= {"LLAMA_ARG_MODEL": str(tiny), "LLAMA_ARG_DEVICE": "numpy"}
    with started_as_the_unit(unit, settings, tmp_path) as (server, wait_until_ready):
        assert wait_until_ready() == 0
        assert_guarded_and_drained(server)
        assert wait_until_ready() == 1  # it does not wait for a server that has ended


@slow
@needs("curl")
def test_the_unit_downloads_into_its_cache(unit, settings, tmp_path):
    settings |= {"LLAMA_ARG_HF_REPO": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    with started_as_the_unit(unit, settings, tmp_path) as (server, wait_until_ready):
        assert wait_until_ready() == 0
        ask = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 10}
        assert "Paris" in server.ask("/v1/chat/completions", ask | {"temperature": 0}, **KEY).text
    assert list((tmp_path / values(unit, "CacheDirectory")[0]).rglob("model.safetensors"))


@slow
@needs("curl", "tini")
def test_the_containers_entry_point_and_health_check(settings, tiny, tmp_path):
    variables = {name: value.replace("/cache", str(tmp_path)) for name, value in pairs(arguments_of("ENV")).items()}
    variables["PATH"] = variables["PATH"].replace("/opt/runtime-core", sys.prefix).replace("$PATH", os.environ["PATH"])
    variables |= settings | {"LLAMA_ARG_MODEL": str(tiny), "RUNTIME_CORE_API_KEY": "a-key"}

    def health():
        return subprocess.call(arguments_of("HEALTHCHECK")[0].partition("CMD ")[2], shell=True, env=variables)

    assert health() == 1
    with started(json.loads(arguments_of("ENTRYPOINT")[0]), variables) as server:
        until(lambda: health() == 0 or server.process.poll() is not None)
        assert_guarded_and_drained(server)


@slow
@needs("debootstrap")
def test_the_containers_build_commands(tmp_path):
    """Each stage's RUN and COPY lines are carried out in a minimal Debian, which stands in for the base image."""
    if os.geteuid():
        pytest.skip("debootstrap and chroot need root")
    from docker.utils import tar

    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    (context := tmp_path / "context").mkdir()
    with tar(str(ROOT), exclude=patterns) as archive:
        subprocess.run(["tar", "-x", "-C", context], stdin=archive, check=True)
    assert not [*context.rglob("*.so"), *context.glob(".git")]

    base = tmp_path / "base"
    suite = re.fullmatch(r"BASE=debian:(\w+)-slim", arguments_of("ARG")[0])[1]
    subprocess.run(["debootstrap", "--variant=minbase", suite, base], check=True)
    shutil.copy("/etc/hosts", base / "etc")
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    if certificates := os.environ.get("PIP_CERT"):
        shutil.copy(certificates, base / "etc/pip.pem")
        variables["PIP_CERT"] = "/etc/pip.pem"

    def inside(command, *flags):
        subprocess.run(["chroot", *flags, stages[-1], "sh", "-c", command], env=variables, check=True)

    stages = []
    for instruction, arguments in instructions():
        if instruction == "FROM":
            stages.append(tmp_path / f"stage{len(stages)}")
            subprocess.run(["cp", "-a", base, stages[-1]], check=True)
        elif instruction == "RUN":
            inside(arguments)
        elif instruction == "COPY":
            *from_build, source, target = arguments.split()
            origin = stages[0] if from_build else context
            shutil.copytree(origin / source.lstrip("/"), stages[-1] / target.lstrip("/"), symlinks=True)
    variables |= pairs(line.replace("$PATH", variables["PATH"]) for line in arguments_of("ENV"))
    as_its_user = f"--userspec={arguments_of('USER')[0]}"
    inside('mkdir "$HF_HOME" "$RUNTIME_CORE_CACHE_DIR" && ! touch /opt/runtime-core/file', as_its_user)
    inside(f"curl --version && {shlex.join(json.loads(arguments_of('ENTRYPOINT')[0]))} --help", as_its_user)
    load = "import ctypes, runtime_core.server, runtime_core_cpu as cpu; ctypes.CDLL(cpu.__path__[0] + '/_kernels.so')"
    inside(f"python -c {shlex.quote(load)}", as_its_user)
