"""The flags, variables and pipes that users of llama.cpp and Ollama bring, and the help and completion."""

import io
import json
import logging
import os
import re
import shlex
import shutil
import socket
import sys
import webbrowser
from contextlib import contextmanager, nullcontext
from unittest import mock

import pexpect
import pytest
import typer

import runtime_core
from runtime_core import server
from runtime_core.cli import app, main, spellings, variables
from runtime_core.server import process
from tests.support.servers import until

COMMANDS = typer.main.get_command(app).commands
SCHEMA = {"type": "object", "properties": {"größe": {"const": 1}}, "required": ["größe"], "additionalProperties": False}


@pytest.fixture
def received(monkeypatch, capsys, tmp_path):
    """Runs a command line, and returns what reached `LLM`, the request and the server. `err` is what it said."""
    monkeypatch.chdir(tmp_path)
    for name in (name for name in list(os.environ) if name.startswith("LLAMA_") or name == "RUNTIME_CORE_API_KEY"):
        monkeypatch.delenv(name)

    def run(line, *, status=0, **environment):
        found = {}

        def load(model, **options):
            found.update(options, model=model)
            llm = mock.MagicMock()
            llm.__enter__().stream = stream
            return llm

        def stream(request, **options):
            found.update(options, request=request)
            yield runtime_core.Chunk(text="", token_ids=[])

        def serve(load, settings, **where):
            load()
            found.update(vars(settings), **settings.defaults, **where)

        with monkeypatch.context() as patch:
            patch.setattr(runtime_core, "LLM", load)
            patch.setattr(server, "serve", serve)
            for name, value in environment.items():
                patch.setenv(f"LLAMA_ARG_{name}", value)
            assert main(shlex.split(line)) == status, capsys.readouterr().err
        run.err = capsys.readouterr().err
        return found

    return run


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("run m 'Why?'", "run m -p 'Why?'"),
        ("run -n 5 m why is -- -1 odd", "run m -p 'why is -1 odd' -n 5"),
        ("run Why? --model=m --temp 0.5 -s 3", "run m -p Why? --temperature 0.5 --seed 3"),
        ("run -p -m -m m -sys --temp", "run m --prompt=-m --system=--temp"),
        ("run m -vp -m -n5", "run m --prompt=-m -n 5"),
        ("run m a -n -1 -c 0 -t -1 -np -1 -ngl all", "run m a"),
        ("run -hf o/n:Q4_0 -p a", "run o/n:Q4_0 a"),
        ("run -hf o/n:Q4_0 -hff f.gguf -p a", "run o/n:f.gguf a"),
        ("run m a -no-cnv -r x -l 5+1 -l 6-inf", "run m a --raw --stop x --logit-bias 5=1 --logit-bias 6=-inf"),
        ("run m a --kv-cache-bytes 1G", "run m a --kv-cache-bytes 1073741824"),
        ("run m a --kv-cache-bytes 1.5kib", "run m a --kv-cache-bytes 1536"),
        ("run m -p==a=", "run m -p ==a="),
        ("run m a --reasoning off", """run m a --chat-template-kwargs '{"enable_thinking": false}'"""),
        ("run m a --format json", """run m a -j '{"type": "object"}'"""),
        ("run m -fa on --jinja -b 512 -fa a", "run m a"),
        ("serve -m m --parallel 2 -ub 64 --sleep-idle-seconds -1", "serve m -np 2 --max-step-tokens 64"),
        (
            "serve m --cors-origins a,b --max-body-bytes 1MB",
            "serve m --allow-origin a --allow-origin b --max-body-bytes 1048576",
        ),
    ],
)
def test_other_tools_spellings_mean_ours(theirs, ours, received):
    def meaning(line):
        found = received(line)
        return found | {
            "response_format": runtime_core.options.answers.check_response_format(
                "", found.get("response_format") or {"type": "text"}
            )
        }

    assert meaning(theirs) == meaning(ours)


def test_every_spelling_and_variable_leads_to_a_flag():
    flags = {
        flag for name in ("run", "serve") for each in COMMANDS[name].params for flag in each.opts + each.secondary_opts
    }
    assert {*spellings.SAME_AS.values(), *spellings.FILE_FOR.values()} <= flags
    assert set(variables.PARAMETERS.values()) <= {each.name for each in COMMANDS["serve"].params}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m -p Hello world", "put the whole prompt in quotes"),
        ("run -m a -hf b -p c", "takes one model"),
        ("run m a -tb 4", "nothing like llama.cpp's -tb"),
        ("embed m --temp 1", "nothing like llama.cpp's --temp"),
        ("run m a -hff f", "--hf-file"),
        ("run a -m", "-m: it needs a value"),
        ("run m a --kv-cache-bytes 1X", "a size such as"),
        ("run m a -ngl some", "a number or all"),
        ("run m a -j {", "--json-schema: it is not JSON"),
    ],
)
def test_wrong_usage_is_named(line, message, received):
    received(line, status=2)
    assert message in received.err


def test_a_flag_that_is_not_needed_is_mentioned(received):
    received("run m a --jinja")
    assert "--jinja has no effect" in received.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_every_file_of_text_is_decoded_alike(encoding, received, tmp_path, monkeypatch):
    text = json.dumps(SCHEMA, ensure_ascii=False, indent=1)
    (path := tmp_path / "text").write_text(text, encoding=encoding, newline="\r\n")
    for flag in ("-j", "-jf"):
        found = received(f"run m -f text -sysf text {flag} text")
        assert [message["content"] for message in found["request"]] == [text, text]
        assert found["response_format"]["json_schema"]["schema"] == SCHEMA
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert received("run m a --chat-template -")["chat_template"] == text


def test_a_schema_binds_the_answer(tiny, capsys):
    assert main(["run", str(tiny), "Why?", "--device", "numpy", "-n", "99", "--json-schema", json.dumps(SCHEMA)]) == 0
    assert json.loads(capsys.readouterr().out) == {"größe": 1}


@contextmanager
def standard_input(kind, folder):
    """Yields a file to read, and the bytes that wait in it."""
    waiting = b"more\n" if kind in ("file", "pipe", "socket") else b""
    if "file" in kind or kind == "null":
        (path := folder / "input").write_bytes(waiting)
        near, far = os.open(os.devnull if kind == "null" else path, os.O_RDONLY), None
    else:
        sockets = (lambda: [each.detach() for each in socket.socketpair()]) if "socket" in kind else os.pipe
        near, far = os.openpty()[::-1] if kind == "terminal" else sockets()
        os.write(far, waiting)
    with open(near) as file, nullcontext() if far is None else open(far, "wb") as other:
        if kind == "ended pipe":
            other.close()
        yield file, waiting


@pytest.mark.skipif("sys.platform == 'win32'")
@pytest.mark.parametrize(
    "kind", ["file", "pipe", "socket", "slow pipe", "empty file", "ended pipe", "idle socket", "null", "terminal"]
)
def test_input_beside_a_prompt_is_mentioned_and_left_unread(kind, received, tmp_path, monkeypatch):
    with standard_input(kind, tmp_path) as (file, waiting):
        monkeypatch.setattr(sys, "stdin", file)
        assert received("run m -p a")["request"] == [{"role": "user", "content": "a"}]
        assert ("add -f - to include it" in received.err) == (bool(waiting) or kind == "slow pipe")
        assert not waiting or os.read(file.fileno(), 99) == waiting


def test_llama_servers_variables_configure_serve_and_flags_win(received):
    environment = {
        "MODEL": "m",
        "HOST": "127.0.0.2",
        "PORT": "1",
        "CTX_SIZE": "99",
        "N_PREDICT": "5",
        "CPU_MOE": "enabled",
    }
    environment |= {"CACHE_TYPE_K": "q8_0", "CACHE_TYPE_V": "q8_0", "N_PARALLEL": "2", "THREADS": ""}
    flags = "m --host 127.0.0.2 --port 1 -c 99 -n 5 --cpu-moe -ctk q8_0 -np 2"
    assert received("serve", **environment) == received(f"serve {flags}")
    flags = "other --host 127.0.0.1 --port 8080 -c 0 -n -1 --n-cpu-moe 1 -ctv f16 --parallel 64"
    assert received(f"serve -m {flags}", **environment) == received(f"serve {flags}")
    assert received("serve", HF_REPO="o/n", HF_FILE="f.gguf")["model"] == "o/n:f.gguf"
    assert received("run m a", **environment) == received("run m a")


@pytest.mark.parametrize(
    ("environment", "status", "message"),
    [
        ({"PORT": "1"}, 0, "using LLAMA_ARG_PORT from the environment"),
        ({"SPLIT_MODE": "row"}, 0, "warning: LLAMA_ARG_SPLIT_MODE has no effect, since it is not supported"),
        ({"JINJA": "1"}, 0, "LLAMA_ARG_JINJA has no effect, since chat templates are always Jinja"),
        ({"SSL_KEY_FILE": "key"}, 1, "LLAMA_ARG_SSL_KEY_FILE is set, and is not supported"),
        ({"CTX_SIZE": "big"}, 2, "LLAMA_ARG_CTX_SIZE"),
        ({"CACHE_TYPE_K": "q8_0", "CACHE_TYPE_V": "f16"}, 2, "the same type"),
        ({"API_KEY_FILE": "absent"}, 1, "cannot read absent"),
        ({"API_KEY_FILE": os.devnull}, 1, "holds no key"),
    ],
)
def test_no_variable_is_ignored_silently(environment, status, message, received):
    received("serve -m m", status=status, **environment)
    assert message in received.err


def test_a_plain_model_is_served_whatever_was_set_for_llama_server(received):
    assert received("serve m") == received("serve m", HOST="127.0.0.2", DEVICE="CUDA0", SSL_KEY_FILE="key")
    assert "not using LLAMA_ARG_DEVICE, LLAMA_ARG_HOST, LLAMA_ARG_SSL_KEY_FILE" in received.err
    assert received("serve m --llama-variables", PORT="1", MODEL="other") == received("serve m --port 1")


def test_a_name_in_the_log_cannot_steer_the_terminal(monkeypatch, capsys):
    def list_models():
        logging.getLogger("runtime_core.formats").warning("%s is passed over", "a\x1b[2J")
        return {"models": []}

    monkeypatch.setattr(runtime_core, "list_models", list_models)
    assert main(["list"]) == 0
    assert "a\\x1b[2J is passed over" in capsys.readouterr().err


def test_keys_are_read_from_a_file(received, tmp_path):
    (tmp_path / "keys").write_text("# ours\r\none \r\n\r\ntwo", encoding="utf-8-sig")
    assert received("serve m --api-key-file keys --api-key zero")["api_keys"] == ["zero", "one", "two"]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("hf.co/o/n:Q4_0", "hf.co/o/n:Q4_0"),
        ("llama3.2:3b", "llama3.2:3b"),
        ("https://huggingface.co/o/n/tree/main", "o/n"),
        ("https://huggingface.co/o/n/resolve/main/a.gguf?download=true", "a.gguf"),
        ("hf.co/o/n/resolve/main/a.gguf?download=true", "a.gguf"),
        ("huggingface.co/o/n?show_file_info=a.gguf", "o/n"),
    ],
)
def test_serve_names_a_model_after_its_address(model, name, received):
    found = received(f"serve {model} --lora {model}")
    assert (found["model"], found["name"], found["lora"]) == (model, name, [model])
    assert received(f"serve mine={model}")["name"] == "mine"


def test_among_several_models_a_wrong_adapter_fails_at_the_start(received, tiny, tiny_gguf, monkeypatch):
    monkeypatch.setattr(server, "serve_models", lambda *models, **where: None)
    for adapter, message in (("absent.gguf", "absent.gguf does not exist"), (tiny_gguf, "is not an adapter")):
        received(f"serve a={tiny} b={tiny_gguf} --lora {adapter}", status=1)
        assert message in received.err


def test_open_shows_the_page_once_the_model_is_loaded(received, monkeypatch, caplog):
    assert received("serve m --open")["open_page"]
    events = []

    class Server(process._Server):
        def run(self, sockets):
            until(lambda: len(events) == 2, seconds=10)

    @contextmanager
    def loaded():
        events.append("loaded")
        yield "m"

    monkeypatch.setattr(process, "_Server", Server)
    monkeypatch.setattr(webbrowser, "open", lambda page: events.append(page) or True)
    process.run(None, loaded(), lambda seconds: None, server.Settings(open_page=True), "127.0.0.1", 0)
    assert events[0] == "loaded"
    assert f"to chat, open {events[1]} in a browser" in caplog.text
    everywhere = mock.Mock(getsockname=lambda: ("0.0.0.0", 80))
    assert process._page_of(everywhere) == "http://127.0.0.1:80/"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_commands_help_has_an_example(name):
    assert COMMANDS[name].hidden or f"runtime-core {name}" in COMMANDS[name].help.split("\n\n")[1]


@pytest.mark.parametrize(("name", "common"), [("run", "--prompt"), ("serve", "--port")])
def test_the_help_begins_with_the_common_options(name, common, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    assert main([name, "--help"]) == 0
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)  # CI's terminal gets colours
    assert max(shown.index(flag) for flag in (common, "--ctx-size", "--temperature")) < shown.index("--threads")
    assert "…" not in shown  # no flag is cut off


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="needs bash")
def test_bash_completes(tmp_path):
    (program := tmp_path / "runtime-core").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m runtime_core "$@"'
    )
    program.chmod(0o700)
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "PS1": "$ "}
    bash = pexpect.spawn("bash --norc", env=environment, encoding="utf-8", timeout=60)
    bash.sendline('eval "$(runtime-core --show-completion)"; echo re""ady')
    bash.expect_exact("ready")
    bash.send("runtime-core run -m model --temper\t")
    bash.expect_exact("ature ")
    bash.close(force=True)


def test_models_are_completed_beside_the_files_that_may_be_one(tmp_path, monkeypatch, capsys):
    models = [{"name": name} for name in ("smol:135m", "smol $(date)", "other/name")]
    monkeypatch.setattr(runtime_core, "list_models", lambda: {"models": models})
    monkeypatch.chdir(tmp_path)
    for name in ("small.gguf", "small.txt"):
        (tmp_path / name).touch()
    monkeypatch.setenv("_RUNTIME_CORE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_CWORD", "2")
    for words, expected in (("run sm", ["smol:135m", "small.gguf"]), ("serve o", ["other/name"]), ("chat sma", [])):
        monkeypatch.setenv("COMP_WORDS", f"runtime-core {words}")
        with pytest.raises(SystemExit):
            main([])
        assert capsys.readouterr().out.split() == expected
