"""Small chat templates in the forms of gpt-oss, Gemma 4 and DeepSeek, and a tiny model that has their tokens.

Each template is as particular as the real one: it wants the same fields, and drops or misplaces the same things.
"""

import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from runtime_core import Reply
from runtime_core.answers import ReplyReader
from tests.support.tiny import VOCAB_SIZE, save_tiny

HARMONY = """<|start|>system<|message|>Effort {{ reasoning_effort | default('medium') }}<|end|>
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages if m.role != 'system' or m is sameas messages[0] %}
{%- if m.role == 'assistant' and '<|channel|>' in m.content %}{{ raise_exception('A header is in the text') }}
{%- elif m.tool_calls %}
{%- if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>
{%- endif %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- elif m.role == 'tool' %}<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }} to=assistant
{{- '<|channel|>commentary<|message|>' }}{{ m.content | tojson }}<|end|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
GEMMA = """{{ '<|think|>' if enable_thinking }}{% for tool in tools or [] %}{{ tool.function.description }}
{{- tool.function.name }}{{ tool.function.parameters.properties | items | rejectattr(0, 'eq', 'description') | list }}
{%- endfor %}{% for m in messages %}
{%- if not (m.role == 'assistant' and loop.previtem and loop.previtem.role == 'assistant') %}
{{- '<|turn>' + m.role.replace('assistant', 'model') + '\\n' }}{% endif %}
{%- if m.tool_calls and m.reasoning_content %}{{ '<|channel>thought\\n' + m.reasoning_content + '\\n<channel|>' }}
{%- endif %}{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
{%- for key, value in c.function.arguments | items %}{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>
{%- endfor %}{% for r in m.tool_responses %}<|tool_response>response:{{ r.name }}{value:<|"|>{{ r.response }}<|"|>}
{{- '<tool_response|>' }}{% endfor %}{{ m.content }}{{ '<turn|>\\n' if m.content or not m.tool_responses }}
{%- endfor %}{% if add_generation_prompt and not messages[-1].tool_responses %}{{ '<|turn>model\\n' }}
{{- '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"""
CALLS, CALLS_END, CALL, CALL_END, SEP = DEEPSEEK_TOKENS = [
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "calls\u2581end", "call\u2581begin", "call\u2581end", "sep")
]
DEEPSEEK_V31 = (
    "{% for m in messages %}<|turn|>{{ m.role if m.role != 'tool' else 'output' }}:{{ m.content }}"
    f"{{{{ '{CALLS}' if m.tool_calls }}}}{{% endfor %}}{{{{ '<think>' if thinking else '</think>' }}}}"
)
DEEPSEEK_V3 = DEEPSEEK_V31.partition("{{ '<think>'")[0] + "{# ```json #}"

_HARMONY_TOKENS = ["<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
_GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
SOURCE = os.environ.get("RUNTIME_CORE_TEST_LLAMA_CPP")


def real_template(name):
    """A case for a template in llama.cpp's source."""
    skip = pytest.mark.skipif(not SOURCE, reason="set RUNTIME_CORE_TEST_LLAMA_CPP to a folder with llama.cpp's source")
    return pytest.param(Path(SOURCE or "", f"models/templates/{name}.jinja"), marks=skip, id=name)


def save_with_their_tokens(folder):
    save_tiny(folder, vocab_size=VOCAB_SIZE + 16, max_position_embeddings=4096)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*_HARMONY_TOKENS, *_GEMMA_TOKENS, *DEEPSEEK_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def read(layout, text, size=None):
    """The thinking, the content and the calls of a text that arrives in pieces of this size."""
    reader, size = ReplyReader(layout), size or len(text) or 1
    pieces = [reader.push(text[start : start + size]) for start in range(0, len(text), size)]
    reply = Reply.joined([*pieces, reader.push("", last=True)])
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.tool_calls]
