"""Nothing that a client sends vanishes from the prompt, however strict or forgetful the chat template is."""

import json
import os
from pathlib import Path

import pytest

from runtime_core import PromptError, Tokenizer
from runtime_core.answers import AnswerOptions, ChatPreprocessor, ReplyReader
from runtime_core.answers.forms import HERMES
from runtime_core.answers.grammar import write_grammar
from runtime_core.text.images import IMAGE_MARK, take_images
from tests.support.forms import DEEPSEEK_V3, GEMMA, HARMONY
from tests.test_json_grammar import matches

SOURCE = os.environ.get("RUNTIME_CORE_TEST_LLAMA_CPP")
REAL_TEMPLATES = sorted(Path(SOURCE, "models/templates").glob("*.jinja")) if SOURCE else []
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": PARAMETERS}}]


def conversation(*turns):
    """A turn is a role, or for an assistant's calls their number, with a + if there is text beside them."""
    messages, texts, ids = [], [], []

    def text():
        texts.append(f"Text{len(texts)}.")
        return texts[-1]

    for turn in turns:
        if turn[0].isdigit():
            ids = [f"call_{len(texts)}_{number}" for number in range(int(turn[0]))]
            calls = [
                {"id": id, "function": {"name": "look_up", "arguments": json.dumps({"key": text()})}} for id in ids
            ]
            messages.append({"role": "assistant", "content": text() if "+" in turn else None, "tool_calls": calls})
        else:
            messages.append(
                {"role": turn, "content": text()} | ({"tool_call_id": ids.pop(0)} if turn == "tool" else {})
            )
    return messages, texts


HISTORIES = [
    "system system user",
    "user user assistant assistant user",
    "assistant user system user",
    "system user 2+ tool tool user",
    "user 1 tool 1+ tool assistant user 2 tool tool",
]
_TURN = "<|turn|>{{ m.role }}:{{ m.content }}"
STRICT = {
    "reads one system message": "{{ messages[0].content if messages[0].role == 'system' }}"
    f"{{% for m in messages if m.role != 'system' %}}{_TURN}{{% endfor %}}",
    "wants users and assistants in turn": "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    f"{{{{ raise_exception('Roles must alternate') }}}}{{% endif %}}{_TURN}{{% endfor %}}",
    "shows one call, and no text beside it": "{{ tools }}{% for m in messages %}{% if m.tool_calls %}"
    f"{{{{ m.tool_calls[0] }}}}{{% else %}}{_TURN}{{% endif %}}{{% endfor %}}",
    "shows tools only to the system": "{% for m in messages %}{{ tools if m.role == 'system' }}{{ m }}{% endfor %}",
}


def assert_loses_nothing(preprocessor):
    for history in HISTORIES:
        messages, texts = conversation(*history.split())
        prompt, _ = preprocessor.chat(messages, AnswerOptions(tools=TOOLS))
        assert [text for text in [*texts, "Looks."] if text not in prompt] == [], history


def preprocessor_of(tiny, template):
    return ChatPreprocessor(Tokenizer(tiny, chat_template=template), 384)


@pytest.mark.parametrize("name", STRICT)
def test_a_history_is_reshaped_for_a_template_that(name, tiny):
    assert_loses_nothing(preprocessor_of(tiny, STRICT[name]))


@pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_a_real_template_loses_nothing_and_its_calls_are_read_back(path, tiny):
    if path.stem.endswith("-tts") or "translategemma" in path.stem or "firefunction" in path.stem:
        with pytest.raises(PromptError, match="chat template"):  # these want variables or fields of their own
            assert_loses_nothing(preprocessor_of(tiny, path))
        return
    assert_loses_nothing(preprocessor := preprocessor_of(tiny, path))
    _, layout = preprocessor.chat(conversation("user")[0], AnswerOptions(tools=TOOLS))
    text = "</think>" * layout.in_thought + layout.form.written([{"name": "look_up", "arguments": {"key": "7"}}])
    grammar = write_grammar(layout, AnswerOptions(tools=TOOLS).functions(), None)
    assert matches(grammar, text)
    assert not matches(grammar, text.replace("key", "other"))
    [call] = ReplyReader(layout).push(text, last=True).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("look_up", {"key": "7"})
    if path.stem in ("Qwen3-Coder", "Qwen3.5-4B", "GLM-4.6"):
        assert layout.form.tags
    if path.stem == "Qwen-Qwen3-0.6B":
        assert layout.form.written([]) == HERMES.written([])


_CALLS = (
    "{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}CALL{% endfor %}"
    "{{ eos_token if m.tool_calls }}{% endfor %}"
)


def test_a_format_is_learnt_without_the_end_token_that_follows_it(tiny):
    template = _CALLS.replace("CALL", "<do> {{ call.function.name }}:{{ call.function.arguments | tojson }}</do>")
    _, layout = preprocessor_of(tiny, template).chat(conversation("user")[0], AnswerOptions(tools=TOOLS))
    assert layout.form.written(2 * [{"name": "f", "arguments": {"a": 1}}]) == 2 * '<do> f:{"a": 1}</do>'


def test_a_model_whose_own_format_cannot_be_read_is_taught_another(tiny):
    template = _CALLS.replace("CALL", "<|call|>{{ call.function.name }}({{ call.function.arguments.key }})")
    messages, _ = conversation("user", "1", "tool")
    prompt, layout = preprocessor_of(tiny, template).chat(messages, AnswerOptions(tools=TOOLS))
    assert (layout.form, prompt.count("<tool_call>"), "<|call|>" in prompt) == (HERMES, 2, False)


def test_what_no_shape_can_show_is_refused(tiny):
    with pytest.raises(PromptError, match="leaves out message 0, whose role is 'user'"):
        preprocessor_of(tiny, "{{ messages[-1].content }}").chat(
            conversation("user", "assistant", "user")[0], AnswerOptions()
        )


def test_thinking_may_be_named_reasoning_and_text_parts_get_a_line_each(tiny):
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "assistant", "content": parts, "reasoning": "Hm"}]
    template = "{{ messages[0].reasoning_content }}|{{ messages[0].content }}"
    assert preprocessor_of(tiny, template).chat(messages, AnswerOptions())[0] == "Hm|a\nb"


def test_a_last_message_is_continued(tiny):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is "}]
    options, preprocessor = AnswerOptions(continue_final_message=True), preprocessor_of(tiny, None)
    assert preprocessor.chat(messages, options)[0].endswith("Hi<|stop|><|turn|>assistant\nIt is ")
    with pytest.raises(PromptError, match="needs a last message that is the assistant's"):
        preprocessor.chat(messages[:1], options)
    messages[1]["content"] = "<think>Let me see,"
    assert preprocessor.chat(messages, options)[1].in_thought


def test_results_are_put_in_the_order_of_their_calls(tiny):
    messages, _ = conversation("user", "2", "tool", "tool")
    chat, options = preprocessor_of(tiny, None).chat, AnswerOptions(tools=TOOLS)
    assert chat([*messages[:2], messages[3], messages[2]], options)[0] == chat(messages, options)[0]


def test_a_model_that_has_deepseeks_template_without_its_tokens_is_taught_hermes_format(tiny):
    _, layout = preprocessor_of(tiny, DEEPSEEK_V3).chat(conversation("user")[0], AnswerOptions(tools=TOOLS))
    assert layout.form == HERMES


def test_the_marks_of_images_survive_each_form(tiny):
    messages, _ = conversation("user", "1+", "tool", "user")
    for message in messages:
        message["content"] = [{"type": "text", "text": message["content"]}, {"type": "image", "image": b""}]
    for template in (HARMONY, GEMMA):
        prompt, _ = preprocessor_of(tiny, template).chat(take_images(messages)[0], AnswerOptions(tools=TOOLS))
        assert IMAGE_MARK.findall(prompt) == ["0", "1", "2", "3"]
