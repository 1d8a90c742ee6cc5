"""How each family of models writes its thinking and its tool calls. The chat template shows which form it uses."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The text around a model's tool calls.

    The calls begin with `marker` and `opening`, have `separator` between them, and end with `closing`. Each call is
    `head` with the function's name in place of NAME, then the arguments as JSON, then `tail`.
    """

    marker: str
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    separator: str = ""  # empty if the form has only one call at a time
    closing: str = ""
    bare: bool = False  # at the answer's start, the marker may be left out
    short_ids: bool = False  # the template wants call ids of nine letters or digits
    writes_ids: bool = False  # the model may write an id after the arguments, which the reader skips

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def bare_start_of(self, name: str) -> str:
        """Return the head up to the end of the name, which is enough to tell a call from other JSON."""
        return f'{self.head.partition("NAME")[0]}{name}"'


HERMES = ToolCallFormat(marker="<tool_call>", tail="}\n</tool_call>", separator="\n<tool_call>")
LLAMA3 = ToolCallFormat(marker="<|python_tag|>", head='{"name": "NAME", "parameters": ', bare=True)
MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]", opening="[", separator=",", closing="]", short_ids=True, writes_ids=True
)
MISTRAL_ARGS = ToolCallFormat(
    marker="[TOOL_CALLS]", head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", short_ids=True
)

THINK = ("<think>", "</think>")
MISTRAL_THINK = ("[THINK]", "[/THINK]")
# In some vocabularies these are special tokens, which would otherwise leave no trace in the text.
MARKERS = (*THINK, *MISTRAL_THINK, HERMES.marker, "</tool_call>", LLAMA3.marker, MISTRAL.marker, "[ARGS]")


def tool_call_format(template: str) -> ToolCallFormat:
    """Detect the format from a chat template's source. The default is Hermes', which is the commonest."""
    if MISTRAL.marker in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else HERMES


def thinking_tags(template: str) -> tuple[str, str]:
    return MISTRAL_THINK if MISTRAL_THINK[0] in template else THINK


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The parts that one answer may have, and how they are written. The grammar and the reader both follow it."""

    tags: tuple[str, str] = THINK  # those that open and close thinking
    in_thought: bool = False  # the prompt ends with the opening tag
    may_think: bool = False  # thinking is allowed even before JSON or a required call
    form: ToolCallFormat = HERMES
    names: tuple[str, ...] = ()  # of the functions that it may call
    several_calls: bool = False
    must_call: bool = False
    must_be_json: bool = False  # unless the model calls a tool

    @property
    def has_free_text(self) -> bool:
        return not (self.must_call or self.must_be_json)

    @property
    def bare_starts(self) -> list[str]:
        """The ways in which a call may begin with no marker. There are none if a JSON answer could be taken for one."""
        allowed = self.form.bare and (self.must_call or not self.must_be_json)
        return [self.form.bare_start_of(name) for name in self.names if allowed]
