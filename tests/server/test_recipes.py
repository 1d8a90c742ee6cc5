"""Each recipe in docs/agents.md runs as it is written, with its real client. `nox -s agents` installs them all.

The model follows a script: it calls the client's tool, and answers once the tool's result is in its prompt.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runtime_core import LLM
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.scripts import follow
from tests.support.servers import in_a_thread
from tests.support.tiny import save_tiny

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text("utf-8")
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}{# tool_calls </think> #}"
RESULT = "Drizzle"
# Some clients report their use, or look for updates, unless they are told not to.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CI": "true"}
CODEX_OFFLINE = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
# A copy that a developer happens to have installed is never run unasked.
WITH_PROGRAMS = bool(os.environ.get("RUNTIME_CORE_TEST_AGENTS"))
needs_programs = pytest.mark.skipif(not WITH_PROGRAMS, reason="`nox -s agents` installs this client and runs it")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("recipes"), max_position_embeddings=2**17)


@pytest.fixture(scope="module")
def server(folder):
    """A coding agent's prompt is too long for the NumPy backend."""
    device = "auto" if WITH_PROGRAMS else "numpy"
    with (
        LLM(folder, ctx_size=2**17, chat_template=TEMPLATE, device=device) as llm,
        in_a_thread(llm, defaults={"temperature": 1}) as running,
    ):
        yield running


def recipe(heading, server, language):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return re.search(f"(?s)```{language}\n(.*?)```", section)[1].replace("http://localhost:8080", server.url)


def run(command, home):
    """Run a client with none of the user's own settings or keys, and return what it prints."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **OFFLINE}
    options = {"cwd": home, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 600}
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def call_then_answer(monkeypatch, server, *calls):
    call = "<think>Hm.</think>" + "\n".join(f"<tool_call>{json.dumps(each)}\n</tool_call>" for each in calls)
    follow(monkeypatch, server.service.llm, lambda prompt: "Take a coat." if RESULT in prompt else call)


@pytest.mark.parametrize(
    ("heading", "module"),
    [("openai", "openai"), ("anthropic", "anthropic"), ("openai-agents", "agents"), ("pydantic-ai", "pydantic_ai")],
)
def test_a_library_finishes_a_tool_loop(heading, module, server, monkeypatch, tmp_path):
    pytest.importorskip(module, reason=f"{heading} is not installed; `nox -s agents` installs it")
    call_then_answer(monkeypatch, server, {"name": "weather", "arguments": {"city": "Oslo"}})
    assert "Take a coat." in run([sys.executable, "-c", recipe(heading, server, "python")], tmp_path)


@needs_programs
def test_claude_code_loads_a_deferred_tool_and_reads_a_file(server, monkeypatch, tmp_path):
    (notes := tmp_path / "notes.txt").write_text(RESULT)
    search = {"name": "ToolSearch", "arguments": {"query": "select:NotebookEdit"}}
    call_then_answer(monkeypatch, server, search, {"name": "Read", "arguments": {"file_path": str(notes)}})
    assert "Take a coat." in run(["sh", "-c", recipe("Claude Code", server, "sh")], tmp_path)


@needs_programs
def test_codex_runs_a_command(server, monkeypatch, tmp_path):
    (tmp_path / "notes.txt").write_text(RESULT)
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_OFFLINE + recipe("Codex", server, "toml"))
    call_then_answer(
        monkeypatch,
        server,
        {"name": "exec_command", "arguments": {"cmd": "cat notes.txt"}},
        {"name": "goals.get_goal", "arguments": {}},
    )
    assert "Take a coat." in run(["codex", "exec", "--skip-git-repo-check", "What do my notes say?"], tmp_path)


@needs_programs
def test_the_evaluation_harness_scores_choices_as_transformers_does(server, folder, tmp_path):
    question, choices = "The river", ["runs", "and the sea"]
    (tmp_path / "data.json").write_text(json.dumps({"question": question, "choices": choices, "label": 0}))
    task = {"task": "own", "output_type": "multiple_choice", "test_split": "train", "dataset_path": "json"}
    task |= {"dataset_kwargs": {"data_files": "data.json"}, "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    command = recipe("lm-evaluation-harness", server, "sh").strip().replace("hellaswag", "own")
    command = command.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(folder))
    run(["sh", "-c", f"{command} --include_path . --log_samples --output_path scores"], tmp_path)

    [samples] = tmp_path.glob("scores/*/samples_*.jsonl")
    tokenize, reference = server.service.llm.tokenize, load_reference(folder)
    for choice, (score, _) in zip(choices, json.loads(samples.read_text())["filtered_resps"], strict=True):
        tokens = tokenize(f"{question} {choice}")
        rows = log_softmax(reference_logits(reference, tokens))
        expected = sum(rows[index - 1, tokens[index]] for index in range(len(tokenize(question)), len(tokens)))
        assert float(score) == pytest.approx(expected, abs=0.05)
