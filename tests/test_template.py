import pytest
from transformers import AutoTokenizer

from runtime_core import LLM, OptionError, PromptError, Tokenizer
from runtime_core.cli import main
from tests.support.convert import write_gguf
from tests.support.tiny import TEMPLATE, edit_json

CONVERSATION = [
    {"role": "system", "content": "Be <b>brief</b> & {{ kind }}."},
    {"role": "user", "content": " Grüße\n"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "{% raw %}"},
]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n{{ m.content|trim }}{% endfor %}\n",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}",
        "{% for m in messages %}{% generation %}{{ m['content'] }}{% endgeneration %}{% endfor %}",
        "{{ strftime_now('%Y') | length }}{% if tools is not none %}tools{% endif %}{{ pad_token }}{{ missing }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    ],
    ids=["plain", "whitespace and break", "json", "generation", "globals", "namespace"],
)
def test_a_template_renders_as_in_transformers(template, tiny_copy):
    (tiny_copy / "chat_template.jinja").write_text(template)
    source = AutoTokenizer.from_pretrained(tiny_copy)
    expected = source.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)
    assert Tokenizer(tiny_copy).apply_chat_template(CONVERSATION) == expected


@pytest.mark.parametrize("stored", ["A", [{"name": "tool_use", "template": "B"}, {"name": "default", "template": "A"}]])
def test_a_template_in_the_tokenizers_settings(stored, tiny_copy):
    (tiny_copy / "chat_template.jinja").unlink()
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=stored)
    assert Tokenizer(tiny_copy).apply_chat_template(CONVERSATION) == "A"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template; send plain text"),
        (b"\xff\xff\xff", "chat_template.jinja is damaged"),
        (b"{% for %}", "chat template failed"),
        (b"{{ 1 / 0 }}", "chat template failed"),
        (b"{{ messages.append(1) }}", "unsafe"),
        (b"{{ ''.__class__.__mro__ }}", "unsafe"),
        (b"{{ raise_exception('Roles must alternate') }}", "rejects the conversation: Roles must alternate"),
    ],
)
def test_trouble_with_a_template_affects_only_chat(template, message, tiny_copy):
    (path := tiny_copy / "chat_template.jinja").unlink()
    if template:
        path.write_bytes(template)
    with LLM(tiny_copy, device="numpy") as llm:
        with pytest.raises(PromptError, match=message):
            llm.chat(CONVERSATION)
        assert len(llm.generate("The river", max_tokens=2, ignore_eos=True).token_ids) == 2


TOOLS = [{"type": "function", "function": {"name": "größe", "description": "<b>", "parameters": {"type": "object"}}}]
THINKING = (
    "{{ tools | tojson }}{{ messages | join(attribute='content') }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.mark.parametrize("container", ["folder", "gguf"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_tools_and_arguments_reach_the_template_that_transformers_would_take(container, tools, tiny_copy, probe):
    source = AutoTokenizer.from_pretrained(tiny_copy)
    source.chat_template = {"default": THINKING, "tool_use": "With " + THINKING}
    source.save_pretrained(tiny_copy)
    gguf_file = write_gguf(tiny_copy, tiny_copy / "model.gguf")
    with LLM(tiny_copy if container == "folder" else gguf_file, device="probe") as llm:
        llm.chat(CONVERSATION, max_tokens=1, tools=tools, chat_template_kwargs={"enable_thinking": False})
    expected = source.apply_chat_template(CONVERSATION, tools=tools, enable_thinking=False, return_dict=False)
    assert probe.steps[0].tokens.tolist() == expected


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_a_template_given_as_text_or_as_a_file_wins(encoding, tiny, tmp_path, probe):
    template = "é\n" + THINKING
    if encoding:
        (tmp_path / "mine.jinja").write_text(template, encoding, newline="\r\n")
    options = ["--chat-template", str(tmp_path / "mine.jinja") if encoding else template]
    options += ["--chat-template-kwargs", '{"enable_thinking": false}', "--device", "probe", "-n", "1"]
    assert main(["run", str(tiny), "-p", "Hi", *options]) == 0
    assert Tokenizer(tiny).decode(probe.steps[0].tokens) == "é\nnullHi<think></think>"


@pytest.mark.parametrize(("given", "cause"), [("chatml", "chatml is missing"), ("{% for %}", "Expected an expression")])
def test_a_given_template_that_cannot_work_is_refused_at_load(given, cause, tiny):
    with pytest.raises(OptionError, match=cause):
        LLM(tiny, chat_template=given)


def test_text_parts_are_joined_and_others_refused(tiny):
    render, parts = Tokenizer(tiny).apply_chat_template, [{"type": "text", "text": text} for text in "ab"]
    assert render([{"role": "user", "content": parts}]) == render([{"role": "user", "content": "a\nb"}])
    with pytest.raises(PromptError, match="give a role and text"):
        render([{"role": "user", "content": [{"type": "image"}]}])
