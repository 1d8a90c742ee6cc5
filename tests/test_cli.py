import io
import itertools
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from runtime_core import LLM
from runtime_core.backend import REUSE
from runtime_core.cli import main
from tests.support.processes import python
from tests.support.tiny import END

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def api(tiny):
    with LLM(tiny, device="numpy") as llm:
        yield llm


def test_run_streams_the_answer_and_nothing_else(command, tiny, api):
    common = ("run", tiny, "--device", "numpy", "-p", "Hello", "-n", 20)
    assert command(*common) == (api.chat(HELLO, max_tokens=20).text + "\n", "")
    assert command(*common, "--raw").out == api.generate("Hello", max_tokens=20).text + "\n"
    expected = api.chat([{"role": "system", "content": "Hm"}, *HELLO], max_tokens=20, temperature=2, seed=3, top_k=5)
    document = json.loads(
        command(*common, "--system", "Hm", "--temperature", 2, "--seed", 3, "--top-k", 5, "--json").out
    )
    assert (document["text"], document["token_ids"]) == (expected.text, expected.token_ids)


def test_run_says_when_the_context_cut_the_answer(command, tiny):
    written = command("run", tiny, "--device", "numpy", "-p", "a", "--raw", "--ctx-size", 9, "--ignore-eos")
    assert "the context of 9 tokens is full" in written.err


def test_verbose_shows_decisions(command, tiny, backend):
    def log(*flags):
        return command("run", tiny, "--device", backend, "-p", "a", "-n", 2, *flags).err

    assert "TRACE: step on" in log("-vvv")
    assert f"on {backend}" in log("-v")
    assert "step on" not in log("-vv")
    assert log() == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tokenize_reads_a_file_as_editors_save_it(encoding, newline, command, tiny_gguf, api, tmp_path):
    (path := tmp_path / "text").write_text("Grüße\n[b]", encoding=encoding, newline=newline)
    assert json.loads(command("tokenize", tiny_gguf, "-f", path).out) == api.tokenize("Grüße\n[b]")


def test_text_can_be_piped(tiny, api):
    assert json.loads(python("-m", "runtime_core", "tokenize", tiny, stdin="Grüße").stdout) == api.tokenize("Grüße")


def test_inspect(command, tiny, tiny_gguf, tiny_reference):
    for model in (tiny, tiny_gguf):
        report = json.loads(command("inspect", model, "--json").out)
        assert (report["architecture"], report["layers"], report["kv_heads"]) == ("llama", 2, 2)
        assert report["weight_bytes"] == 4 * report["parameters"] == 4 * tiny_reference.num_parameters()
        assert report["kv_bytes_per_token"] == 256
    assert "21 F32" in command("inspect", tiny).out


def test_devices(command, backend):
    assert backend in command("devices").out
    report = json.loads(command("devices", "--json").out)
    statuses = {device["device"]: device["status"] for plugin in report["plugins"] for device in plugin["devices"]}
    assert statuses.pop(report["auto"]).startswith("chosen by auto: the ")
    assert (report["advice"] is None) == bool(statuses)


def test_bench(command, tiny, backend):
    report = json.loads(command("bench", tiny, "--device", backend, "--ctx-size", 64, "--json").out)
    (result,) = report["results"]
    assert (result["prompt_tokens"], result["new_tokens"], len(result["runs"])) == (48, 16, 3)
    assert report["graph_cache"]["compiles"] == 1
    assert "DECODE/S" in command("bench", tiny, "--device", backend, "--prompt-tokens", 8, "-n", 4).out


def test_bench_sweeps_in_one_load(command, tiny, probe):
    sweeps = ("--pools", "vmm,buffer", "--ctx-sizes", "64,99", "--batch-sizes", "1,3", "--prompt-tokens", "5,40")
    report = json.loads(command("bench", tiny, "--device", "probe", *sweeps, "-n", 3, "--repeats", 1, "--json").out)
    cases = [(r["pool"], r["ctx_size"], r["batch_size"], r["prompt_tokens"]) for r in report["results"]]
    assert cases == list(itertools.product(["vmm", "buffer"], [64, 99], [1, 3], [5, 40]))
    assert (probe.calls.count("load_graph"), probe.pool.strategy) == (1, "buffer")
    assert {len(step.tokens) for step in probe.steps} == {1, 3, 5, 15, 40, 120}


def test_check(command):
    report = json.loads(command("check", "--device", "numpy", "--only", "stale", "--json").out)
    assert (report["device"], report["passed"], report["failed"]) == ("numpy:CPU", 4, 0)


def test_check_fails_a_broken_device(command, probe):
    probe.verdict = REUSE
    written = command("check", "--device", "probe", "--only", "notices", status=1)
    assert "failed  stale buffers: check_reuse notices new ones: check_reuse says REUSE" in written.out


def test_cache_shows_and_clears(command, empty_cache):
    empty_cache.store(
        empty_cache.key("vendor card", 1), 5, lambda folder: shutil.copy(__file__, folder) and next(folder.iterdir())
    )
    assert "vendor-card" in command("cache").out
    assert json.loads(command("cache", "--json").out)["bytes"] == Path(__file__).stat().st_size
    assert json.loads(command("cache", "--clear", "--json").out)["entries"] == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run absent.gguf -p a", 1, "absent.gguf does not exist"),
        ("run MODEL -p a --device tpu", 1, "there is no backend 'tpu'"),
        ("run MODEL -p a --temperature -1", 1, "temperature is -1"),
        ("run MODEL -p abc --ctx-size 2 --device numpy", 1, "the context holds 2"),
        ("run MODEL -f absent.txt", 1, "cannot read absent.txt"),
        ("run MODEL -p a --draft-device cpu --device numpy", 1, "need a draft"),
        ("bench MODEL --prompt-tokens 2000 --device numpy", 1, "do not fit the context"),
        ("bench MODEL --pools vmm,slab --device numpy", 1, "unknown pool 'slab'"),
        ("bench MODEL --batch-sizes 1,,2", 2, "--batch-sizes"),
        ("run MODEL -p a --device numpy=3", 1, "places 3 layers, but the model has 2"),
        ("run MODEL -p a --trace absent/trace.json --device numpy", 1, "cannot write the trace"),
        ("check --device numpy --only tides", 1, "no check has 'tides'"),
        ("check --device numpy --backend-option turbo=1", 1, "unknown numpy:CPU option 'turbo'"),
        ("run MODEL -f ~nobody-at-all/a", 1, "cannot read ~nobody-at-all/a"),
        ("run MODEL -p a --trace ~nobody-at-all/a --device numpy", 1, "cannot write the trace"),
        ("run ~nobody-at-all/a.gguf -p a", 1, "does not exist"),
        ("inspect absent.gguf --json", 1, "does not exist"),
        ("run MODEL -p a -n many", 2, "--max-tokens"),
        ("run MODEL -p a --logit-bias 5", 2, "--logit-bias"),
        ("run MODEL -p a --raw --system b", 2, "--raw skips"),
        ("run MODEL --promt a", 2, "--promt"),
        ("run", 2, "model"),
        ("fly", 2, "fly"),
    ],
)
def test_a_failure_is_one_line(arguments, status, message, command, tiny):
    written = command(*(tiny if word == "MODEL" else word for word in arguments.split()), status=status)
    assert written.out == ""
    (line,) = written.err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"numpy", "tokenizers", "openvino"}), (["inspect", "MODEL"], {"openvino", "huggingface_hub"})],
)
def test_light_commands_import_no_vendor_library(arguments, unwanted, tiny_gguf):
    words = [tiny_gguf if word == "MODEL" else word for word in arguments]
    imports = python("-X", "importtime", "-m", "runtime_core", *words).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {*unwanted, "torch", "runtime_core_openvino"}


@pytest.mark.skipif("sys.platform != 'linux'", reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["-p a >/dev/full", "-p a >&-", "-f - <&-"])
def test_a_stream_that_is_full_or_closed_is_one_line(redirection, tiny):
    line = f"{shlex.join([sys.executable, '-m', 'runtime_core', 'tokenize', str(tiny)])} {redirection}"
    finished = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr.count("\n"), finished.stderr[:7]) == (1, 1, "error: ")


def test_chat_keeps_the_conversation(command, tiny, api, probe, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\ntwo\\\nlines\n/clear\nHello\n/exit\nnever\n"))
    options = ("--device", "probe", "-n", 1, "--prefix-cache-tokens", 0)
    written = command("chat", tiny, *options, "--logit-bias", f"{api.tokenize('x')[0]}=100")
    assert written.out == "x\n" * 3
    second = [*HELLO, {"role": "assistant", "content": "x"}, {"role": "user", "content": "two\nlines"}]
    prompts = [api.tokenizer.decode(step.tokens) for step in probe.steps]
    assert prompts == [api.tokenizer.apply_chat_template(messages) for messages in (HELLO, second, HELLO)]


def test_in_a_terminal_ctrl_c_stops_the_answer_and_escapes_are_only_shown(tiny, api):
    escape = api.tokenize("\x1b")[0]
    options = [
        "--device",
        "numpy",
        "--ctx-size",
        "90000",
        "--logit-bias",
        f"{escape}=100",
        "--logit-bias",
        f"{END}=-99",
    ]
    chat = pexpect.spawn(
        sys.executable,
        ["-m", "runtime_core", "chat", str(tiny), "--no-history", *options],
        encoding="utf-8",
        timeout=60,
        # A shell's background job ignores SIGINT, and so would every process that it starts.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    for _ in range(2):
        chat.expect_exact("> ")
        chat.sendline("Hello")
        chat.expect_exact(r"\x1b\x1b")
        chat.sendintr()
    chat.expect_exact("> ")
    chat.send("exit\x01/\r")  # Ctrl-A goes to the start of the line
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0
