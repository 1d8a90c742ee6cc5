"""`chat`: its commands, its files, a full context, thinking, and the history of a real terminal."""

import contextlib
import io
import json
import os
import stat
import sys

import pexpect
import pytest
from PIL import Image

from runtime_core import LLM, OutOfMemory
from runtime_core.cli import main, terminal
from runtime_core.cli.options import LoadingFlags
from tests.support import forms
from tests.support.scripts import follow
from tests.support.vision import save_seeing


class Keyboard(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def model(tiny):
    with LLM(tiny, device="numpy", ctx_size=300, threads=1) as llm:
        yield llm


@pytest.fixture
def chat(model, monkeypatch, capsys, tmp_path):
    """Pipes lines to `chat`, and returns what it wrote. `chat.asked` has each conversation that it answered."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, llm=model, flags=("-n", "2"), says="ok", encoding="utf-8", typed=False):
        def stream(messages, **options):
            chunks = LLM.stream(llm, messages, **options)
            run.asked.append(messages)
            return chunks

        run.asked = []
        follow(monkeypatch, llm, says)
        monkeypatch.setattr(llm, "stream", stream)
        monkeypatch.setattr(LoadingFlags, "load", lambda self: contextlib.nullcontext(llm))
        piped = io.BytesIO("".join(line + "\r\n" for line in lines).encode(encoding))
        monkeypatch.setattr(sys, "stdin", (Keyboard if typed else io.TextIOWrapper)(io.BufferedReader(piped), "utf-8"))
        capsys.readouterr()
        run.status = main(["chat", "loaded", "--temp", "1", "--no-history", *flags])
        return capsys.readouterr()

    return run


def texts(messages):
    return [message["content"] for message in messages]


def test_commands_never_reach_the_model_and_paths_do(chat, tmp_path):
    messages = ["/etc/hosts is what?", f"/{tmp_path.parts[1]} is full", " /hlep", "/no_think Why?", "// why?", "/a.txt"]
    slips = ["/hlep", "/set system x", "/clear it", "/bye now"]
    written = chat("/help", "/?", *slips, *messages, "/bye", "never", typed=True)
    assert texts(chat.asked[-1])[::2] == [message.strip() for message in messages]
    assert (written.err.count("/save FILE"), written.err.count("error: ")) == (2, 4)
    assert chat(*slips, "/help", "/bye", "never").out == "ok\n" * len(slips)  # a script's are messages
    assert texts(chat.asked[-1])[::2] == slips


def test_a_failure_leaves_a_person_the_chance_to_save(chat, model, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OutOfMemory("the device is full")

    monkeypatch.setattr(LLM, "stream", fail)
    chat("a", "/save piped")
    assert chat.status == 1
    assert "the device is full" in chat("a", "/save typed", typed=True).err
    assert [path.name for path in tmp_path.iterdir()] == ["typed"]
    assert "type it again" in chat("Grüße", encoding="cp1252", typed=True).err
    assert chat.status == 0


def test_the_system_message_can_be_changed_and_outlasts_clear(chat):
    chat("a", "/system Be brief.", "b", "/clear", "c", '/system ""', "d")
    assert list(map(texts, chat.asked)) == [["a"], ["Be brief.", "a", "ok", "b"], ["Be brief.", "c"], ["c", "ok", "d"]]


def test_retry_replaces_the_last_answer(chat):
    answers = iter(["no", "ok", "ok", "ok"])
    written = chat("/retry", "a", "/retry", "b", "/retry", says=lambda prompt: next(answers))
    assert list(map(texts, chat.asked)) == [["a"], ["a"], ["a", "ok", "b"], ["a", "ok", "b"]]
    assert (written.err.count("nothing to retry"), written.err.count("the answer is the same")) == (1, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_piped_lines_are_decoded_as_files_are(encoding, chat):
    chat("Grüße", "/clear", "日本", encoding=encoding)
    assert list(map(texts, chat.asked)) == [["Grüße"], ["日本"]]


def test_piped_bytes_that_are_no_text_fail(chat):
    assert "is not utf-8 text" in chat("Grüße", encoding="cp1252").err
    assert (chat.status, chat.asked) == (1, [])


def test_a_full_context_drops_early_turns_and_saves_them_all_the_same(chat, model, tmp_path):
    questions = [f"Question {number}" for number in range(20)]
    written = chat("/system Hm", *questions[:-1], "long " * 400, questions[-1], "/save all")
    assert written.out == "ok\n" * 20
    assert written.err.count("error: ") == written.err.count("the message alone does not fit") == 1
    assert 0 < written.err.count("no longer sees the first") < 8  # not at each turn, so the prefix cache helps
    for question, messages in zip(questions, chat.asked, strict=True):
        assert (messages[0]["content"], messages[1]["role"], messages[-1]["content"]) == ("Hm", "user", question)
        assert len(model.tokenize(model.apply_chat_template(messages))) <= model.ctx_size - 2
    assert min(map(len, chat.asked[1:])) > 2
    assert [turn["question"] for turn in json.loads((tmp_path / "all").read_text())["turns"]] == questions


def test_a_conversation_with_a_picture_is_saved_and_loaded(chat, tmp_path):
    Image.new("RGB", (8, 8), "red").save(picture := tmp_path / "red.png")
    with LLM(save_seeing(tmp_path / "model", "SmolVLM"), device="numpy", threads=1) as llm:
        chat("/system Hm", "/image red.png", "Grüße", "/save my chat", "Why?", llm=llm)
        expected = chat.asked[-1]
        assert expected[1]["content"][0]["image"] == picture.read_bytes()
        picture.unlink()
        chat("other", "/load 'my chat'", "Why?", llm=llm)
        assert chat.asked[-1] == expected
    assert stat.S_IMODE((tmp_path / "my chat").stat().st_mode) == 0o600
    assert "no vision tower" in chat("a", "/load my chat", "b").err
    assert texts(chat.asked[-1]) == ["a", "ok", "b"]


def test_a_failed_load_keeps_the_conversation(chat, tmp_path):
    turn = {"question": "x", "images": [], "answer": "y"}
    good = {"format": "runtime-core conversation", "version": 1, "system": None, "turns": [turn]}
    changes = [{"version": 2}, {"format": 1}, {"system": 1}, {"turns": [turn | {"answer": None}, turn]}]
    changes += [{"turns": [turn | {"images": [image]}]} for image in ("!", 1)]
    contents = [*(json.dumps(good | change) for change in changes), json.dumps(good)[:-5], "[" * 100_000, "", "[]"]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_text(content)
    (tmp_path / "good").write_text(json.dumps(good), encoding="utf-16")
    names = [*range(len(contents)), "absent", "."]
    written = chat("a", *(f"/load {name}" for name in names), "b", "/load good", "c")
    assert written.err.count("error: ") == len(names)
    assert "its format has version 2" in written.err
    assert list(map(texts, chat.asked[1:])) == [["a", "ok", "b"], ["x", "y", "c"]]


def test_a_failed_save_harms_no_file_and_keeps_the_conversation(chat, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    assert "error" not in chat("/save kept", "earlier", "/save ./kept").err
    (tmp_path / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refused = chat("/save notes", "/save kept", "/load kept", "/clear", "/save kept")
    assert refused.err.count("is not this conversation") == 3
    monkeypatch.setattr(os, "fsync", full)
    failed = chat("/load kept", "a", "/save kept", "/save absent/file", "/save .", "/save", "b")
    assert (failed.err.count("error: "), failed.err.count("No space left")) == (4, 1)
    assert texts(chat.asked[-1]) == ["earlier", "ok", "a", "ok", "b"]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("template", "says"),
    [
        (forms.HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}{# <think></think> #}", "<think>Hm.</think>\n\nYes"),
    ],
    ids=["harmony", "tags"],
)
def test_a_terminal_shows_thinking_apart_and_a_script_gets_its_tags(
    template, says, chat, tmp_path, capsys, monkeypatch
):
    with LLM(forms.save_with_their_tokens(tmp_path), device="numpy", chat_template=template, threads=1) as llm:
        piped = "Yes" if template == forms.HARMONY else says
        assert chat("a", "b", llm=llm, flags=(), says=says).out == f"{piped}\n" * 2
        assert chat.asked[-1][1] == {"role": "assistant", "content": piped}
        assert (main(["run", "loaded", "Why?", "--temp", "1"]), capsys.readouterr().out) == (0, f"{piped}\n")
        monkeypatch.setattr(terminal, "is_terminal", lambda: True)
        assert chat("a", "b", llm=llm, flags=(), says=says) == ("Yes\n" * 2, "Thinking: Hm.\n\n" * 2)
        assert chat.asked[-1][1] == {"role": "assistant", "content": "Yes"}
        assert main(["run", "loaded", "Why?", "--temp", "1"]) == 0
        assert capsys.readouterr() == ("Yes\n", "Thinking: Hm.\n\n")
        cut = len(llm.tokenize(says.partition("Hm.")[0] + "Hm."))
        assert main(["run", "loaded", "Why?", "--temp", "1", "-n", str(cut)]) == 0
        assert "was still thinking" in capsys.readouterr().err


@pytest.fixture
def history(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the folder of state is XDG's")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("INPUTRC", raising=False)
    return tmp_path / "runtime-core/history.json"


def test_in_a_terminal_run_chats_with_the_history_of_earlier_runs(tiny, history):
    history.parent.mkdir()
    history.write_text(json.dumps({"version": 1, "entries": [*map(str, range(999)), "from before"]}))
    arguments = ["-m", "runtime_core", "run", str(tiny), "--device", "numpy", "-n", "1"]
    child = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=60, cwd=history.parent)
    for keys in ("\x10", '"""one\rtwo"""', "/save saved"):  # Ctrl-P is the up arrow
        child.expect(r"\n(\x1b\[\?2004h)?> ")
        child.send(keys + "\r")
    child.expect_exact("Saved")
    child.sendline("/bye")
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    turns = json.loads(history.with_name("saved").read_text())["turns"]
    assert [turn["question"] for turn in turns] == ["from before", "one\ntwo"]
    entries = json.loads(history.read_text())["entries"]
    assert (len(entries), entries[-4:]) == (1000, ["from before", "one\ntwo", "/save saved", "/bye"])
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("flags", "variable", "earlier", "is_kept"),
    [
        ([], "", None, True),
        (["--no-history"], "", None, False),
        ([], "0", None, False),
        ([], "", '{"version": 2}', False),
    ],
)
def test_history_can_be_off_and_never_replaces_another_format(
    flags, variable, earlier, is_kept, history, model, monkeypatch, capsys
):
    if earlier:
        history.parent.mkdir()
        history.write_text(earlier)
    monkeypatch.setenv("RUNTIME_CORE_HISTORY", variable)
    monkeypatch.setattr(LoadingFlags, "load", lambda self: contextlib.nullcontext(model))
    monkeypatch.setattr(sys, "stdin", Keyboard(io.BytesIO(b"/?\n")))
    assert main(["chat", "loaded", *flags]) == 0
    expected = json.dumps({"version": 1, "entries": ["/?"]}) if is_kept else earlier
    assert (history.read_text() if history.exists() else None) == expected
    assert capsys.readouterr().err.count("no history is kept") == bool(earlier)
