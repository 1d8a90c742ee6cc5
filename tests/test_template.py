import pytest
from transformers import AutoTokenizer

from runtime_core import LLM, PromptError, Tokenizer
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
