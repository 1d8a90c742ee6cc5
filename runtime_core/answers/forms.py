"""How each family of models writes its thinking and its tool calls. The chat template shows which form it uses."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ArgumentTags(NamedTuple):
    """The text around each argument, in a format that does not write them as one JSON object."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The text around a model's tool calls.

    The calls begin with `marker` and `opening`, have `separator` between them, and end with `closing`. Each call is
    `head` with the function's name in place of NAME, then the arguments as JSON or in `tags`, then `tail`.
    """

    marker: str
    gap: str = ""  # the white space that the template writes after the marker; a model may write other or none
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    separator: str = ""  # empty if the form has only one call at a time
    closing: str = ""
    bare: bool = False  # at the answer's start, the marker may be left out
    short_ids: bool = False  # the template wants call ids of nine letters or digits
    writes_ids: bool = False  # the model may write an id after the arguments, which the reader skips
    other_markers: tuple[str, ...] = ()  # that models write in place of `marker`
    other_heads: tuple[str, ...] = ()  # that models write in place of `head`
    tags: ArgumentTags | None = None
    text_arguments: bool = False  # the template wants an earlier call's arguments as JSON text, and not as a dict
    quote: str = ""  # if the arguments are in Gemma 4's notation, what stands around a string
    other_tokens: tuple[str, ...] = ()  # special tokens that the reader must see, besides those in the fields above

    @property
    def lead(self) -> str:
        """The bracket that follows the marker in every call, if there is one."""
        first = (self.opening + self.head)[0]
        return first if first in "{[<" else ""

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def heads_of(self, name: str) -> list[str]:
        return [head.replace("NAME", name) for head in (self.head, *self.other_heads)]

    def bare_starts_of(self, name: str) -> list[str]:
        """Return each head up to the end of the name, which is enough to tell a call from other JSON."""
        return [f'{head.partition("NAME")[0]}{name}"' for head in (self.head, *self.other_heads)]

    def written(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls as the model writes them. Each function has a `name` and `arguments`."""
        calls = [self.head_of(each["name"]) + self._arguments(each["arguments"]) + self.tail for each in functions]
        if self.bare:
            return "\n".join(calls)
        separator = self.separator + self.gap * self.separator.endswith(self.marker)
        return f"{self.marker}{self.gap}{self.opening}{separator.join(calls)}{self.closing}"

    def _arguments(self, arguments: Any) -> str:
        if self.quote:
            return in_gemmas_notation(arguments)
        if not (self.tags and isinstance(arguments, Mapping)):
            return to_json(arguments)
        before_key, before_value, after_value = self.tags
        texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        return "".join(f"{before_key}{key}{before_value}{text}{after_value}" for key, text in texts.items())


def pieces_of(head: str) -> list[str]:
    """The pieces of a head, between which a model may write any white space. Only JSON has more than one."""
    if not head.startswith('{"'):
        return [head]
    return re.findall(r'"[^"]*"|\S', head) + [""] * head.endswith(" ")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


BARE_KEY = r"""[^\s:'"<{}\[\],]([^:{}\n]{0,126}[^\s:{}])?"""  # one that needs no quotes in Gemma 4's notation


def in_gemmas_notation(value: object) -> str:
    """Like JSON, but keys are bare, and a string stands between two `GEMMA4.quote` with no escapes."""
    match value:
        case str():
            return f"{GEMMA4.quote}{value}{GEMMA4.quote}"
        case Mapping():
            keys = (key if re.fullmatch(BARE_KEY, key) else in_gemmas_notation(key) for key in map(str, value))
            return "{" + ",".join(map("{}:{}".format, keys, map(in_gemmas_notation, value.values()))) + "}"
        case list():
            return "[" + ",".join(map(in_gemmas_notation, value)) + "]"
    return to_json(value)


HERMES = ToolCallFormat(marker="<tool_call>", gap="\n", tail="}\n</tool_call>", separator="\n<tool_call>")
LLAMA3 = ToolCallFormat(
    marker="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    other_heads=('{"type": "function", "name": "NAME", "parameters": ', '{"name": "NAME", "arguments": '),
    bare=True,
)
MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]", opening="[", separator=",", closing="]", short_ids=True, writes_ids=True
)
MISTRAL_ARGS = ToolCallFormat(
    marker="[TOOL_CALLS]", head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", short_ids=True
)
GRANITE3 = ToolCallFormat(
    marker="<|tool_call|>", other_markers=("<tool_call>",), opening="[", separator=",", closing="]"
)

_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _CALL_SEPARATOR = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
DEEPSEEK_V3 = ToolCallFormat(
    marker=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}function{_CALL_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{_CALL_END}",
    separator="\n",
    closing=_CALLS_END,
)
DEEPSEEK_V31 = ToolCallFormat(
    marker=_CALLS_BEGIN,
    opening=_CALL_BEGIN,
    head=f"NAME{_CALL_SEPARATOR}",
    tail=_CALL_END,
    separator=_CALL_BEGIN,
    closing=_CALLS_END,
)
DEEPSEEK = (DEEPSEEK_V3, DEEPSEEK_V31)  # their templates write calls, and leave it to the caller to describe the tools

# These two have a grammar, a parser and a way of rendering of their own, in `gemma` and `harmony`.
GEMMA4 = ToolCallFormat(
    marker="<|tool_call>",
    head="call:NAME",
    tail="<tool_call|>",
    separator="<|tool_call>",
    quote='<|"|>',
    other_tokens=("<|channel>", "<channel|>"),
)
HARMONY = ToolCallFormat(
    marker=" to=functions.",
    head="NAME<|channel|>commentary <|constrain|>json<|message|>",
    tail="",
    other_tokens=("<|start|>", "<|end|>"),
)

THINK = ("<think>", "</think>")
MISTRAL_THINK = ("[THINK]", "[/THINK]")
GEMMA4_THINK = ("<|channel>thought", "<channel|>")
# In some vocabularies these are special tokens, which would otherwise leave no trace in the text.
MARKERS = (*THINK, *MISTRAL_THINK, HERMES.marker, "</tool_call>", LLAMA3.marker, MISTRAL.marker, "[ARGS]")
_CALL_TAG = re.compile(r"<[^<>\s{}]{0,40}(call|invoke|function|action)[^<>{}]{0,40}>", re.IGNORECASE)


def known_format(template: str, added_tokens: Collection[str]) -> ToolCallFormat | None:
    """Recognise by its source a format that cannot be learnt, such as one with ids, channels or no marker."""
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY
    if f"{GEMMA4.marker}call:" in template:
        return GEMMA4
    # Models that were distilled from DeepSeek's have its template, but not its tokens.
    if _CALLS_BEGIN in template and _CALLS_BEGIN in added_tokens and not shows_tools(template):
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if f"{GRANITE3.marker} followed by a JSON list" in template:
        return GRANITE3
    if MISTRAL.marker in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else None


def shows_tools(template: str) -> bool:
    return re.search(r"\btools\b", template) is not None


def has_its_own_format(template: str, added_tokens: Iterable[str]) -> bool:
    """Whether the model has tags for calls, and is not taught Hermes' format."""
    return HERMES.marker not in template and any(map(_CALL_TAG.search, [template, *added_tokens]))


def thinking_tags(template: str) -> tuple[str, str]:
    if GEMMA4_THINK[0] in template:
        return GEMMA4_THINK
    return MISTRAL_THINK if MISTRAL_THINK[0] in template else THINK


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The parts that one answer may have, and how they are written. The grammar and the reader both follow it."""

    tags: tuple[str, str] = THINK  # those that open and close thinking
    in_thought: bool = False  # the prompt ends with the opening tag
    in_final: bool = False  # the prompt has opened Harmony's final channel
    may_think: bool = False  # thinking is allowed even before JSON or a required call
    form: ToolCallFormat = HERMES
    names: tuple[str, ...] = ()  # of the functions that it may call
    argument_types: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)  # for a form with tags
    several_calls: bool = False
    must_call: bool = False
    must_be_json: bool = False  # unless the model calls a tool

    @property
    def has_free_text(self) -> bool:
        return not (self.must_call or self.must_be_json)

    @property
    def triggers(self) -> list[tuple[str, str]]:
        """What begins a call, as pairs of a marker and the text after it. A marker alone may be prose about calls."""
        form = self.form
        leads = [form.lead] if form.lead else sorted({form.opening[:1] or form.head_of(name)[0] for name in self.names})
        # A model that has a tag before the name sometimes forgets the marker.
        unmarked = [("", form.head.partition("NAME")[0])] if form.tags and form.lead and not form.opening else []
        return [(marker, lead) for marker in (form.marker, *form.other_markers) for lead in leads] + unmarked

    @property
    def bare_starts(self) -> list[str]:
        """The ways in which a call may begin with no marker. There are none if a JSON answer could be taken for one."""
        allowed = self.form.bare and (self.must_call or not self.must_be_json)
        return [start for name in self.names if allowed for start in self.form.bare_starts_of(name)]
