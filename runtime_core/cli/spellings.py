"""llama.cpp's and Ollama's spellings of our flags. They are rewritten before parsing, so that --help stays short."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from typer import BadParameter

from runtime_core.cli.files import read_file


def _by_spelling(table: dict[str, str]) -> dict[str, str]:
    return {spelling: meaning for meaning, spellings in table.items() for spelling in spellings.split()}


SAME_AS = _by_spelling(
    {
        "--allow-origin": "--cors-origins",
        "--chat-template": "--chat-template-file",
        "--cpu-moe": "-cmoe",
        "--device": "-dev",
        "--draft": "--draft_model_path -md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "--draft-device": "-devd --device-draft --spec-draft-device",
        "--idle-seconds": "--sleep-idle-seconds",
        "--json-schema": "--format",
        "--kv-type": "-ctk -ctv --cache-type-k --cache-type-v",
        "--logit-bias": "-l",
        "--max-sequences": "--parallel",
        "--max-step-tokens": "-ub --ubatch-size",
        "--max-tokens": "--predict --n-predict",
        "--n-cpu-moe": "-ncmoe",
        "--n-gpu-layers": "--gpu-layers",
        "--no-mmproj": "--no-mmproj-auto",
        "--raw": "-no-cnv --no-conversation",
        "--reasoning": "-rea",
        "--repetition-penalty": "--repeat-penalty",
        "--seed": "-s",
        "--stop": "-r --reverse-prompt",
        "--system": "-sys --system-prompt",
        "--temperature": "--temp",
        "--top-n-sigma": "--top-nsigma",
        "--typical-p": "--typical",
    }
)
FILE_FOR = _by_spelling(  # these name a file whose text is the value of our flag
    {"--grammar": "--grammar-file", "--json-schema": "-jf --json-schema-file", "--system": "-sysf --system-prompt-file"}
)
MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url")
HUB_FILE_FLAGS = ("-hff", "--hf-file")
NOT_NEEDED = _by_spelling(  # each with the reason
    {
        "chat templates are always Jinja": "--jinja",
        "each backend chooses its attention kernels": "-fa --flash-attn",
        "--max-step-tokens is the only size of a batch": "-b --batch-size",
        "requests are always batched": "-cb --cont-batching",
        "/metrics is always served": "--metrics",
        "a model's files say what it is for": "--embedding --embeddings --rerank --reranking",
        "`run` answers a prompt once, and `chat` converses": "-st --single-turn -cnv --conversation",
        "the prompt is never printed": "--no-display-prompt",
    }
)
# Without this list, the parser would take -tb for -t with the value b.
_UNSUPPORTED = re.compile(
    r"-(cl|cms|co|cram|ctkd|ctvd|ctxcp|cmoed|fit[ct]?|hft|kv[ou]|lc[ds]|lm|lv|lzm|mg|mli|mmu|ncffn|ncmoed|ngld|nkvo|nocb|"
    r"no-kvu|nr|sm|sp|sps|tb|tbd|td|to|ts)"
)
_ATTENTION_CHOICES = ("on", "off", "auto", "0", "1")


@dataclass
class Line:
    """A command's arguments in our spelling."""

    options: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)  # those that flags such as -m give
    positionals: list[str] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)  # the names among `options`
    notes: list[str] = field(default_factory=list)


def respell(arguments: list[str], takes_value: Mapping[str, bool], *, most_models: float) -> Line:
    """Rewrite the arguments of a command whose own flags are `takes_value`. Its own flags always win."""
    line = Line()
    models: list[str] = []
    hub_file = None
    rest = list(arguments)

    def value_of(word: str) -> str:
        name, equals, value = word.partition("=")
        if not (equals or rest):
            raise BadParameter("it needs a value", param_hint=name)
        return value if equals else rest.pop(0)

    while rest:
        word = rest.pop(0)
        name = word.partition("=")[0]
        if len(name) == 2 and name in takes_value:  # whatever is joined to a letter is its value, as in -p=x
            name = word
        ours = name if name in takes_value else SAME_AS.get(name) or FILE_FOR.get(name, "")
        if word == "--":
            line.positionals += rest
            break
        if word == "-" or not word.startswith("-"):
            line.positionals.append(word)
        elif ours in takes_value:
            line.flags.add(ours)
            if takes_value[ours]:
                value = value_of(word)
                line.options += [ours, read_file(value) if name in FILE_FOR else value]
            else:
                line.options.append(ours + word.removeprefix(name))
        elif name in MODEL_FLAGS:
            models.append(value_of(word))
        elif name in HUB_FILE_FLAGS:
            hub_file = value_of(word)
        elif name in NOT_NEEDED:
            line.notes.append(f"note: {name} has no effect, since {NOT_NEEDED[name]}")
            if name in ("-b", "--batch-size") or (name in ("-fa", "--flash-attn") and _is_choice(rest)):
                value_of(word)
        elif ours or _UNSUPPORTED.fullmatch(name):
            raise BadParameter(f"this command has nothing like llama.cpp's {name}")
        else:  # short flags that are joined, as in -n5 and -vp, or a mistake that the parser will name
            line.options.append(word)
            valued = [place for place, letter in enumerate(word) if place and takes_value.get(f"-{letter}")]
            if word[1] != "-" and valued[:1] == [len(word) - 1]:
                line.options.append(value_of(name))
    if len(models) > most_models:
        raise BadParameter(f"it takes one model, and was given {' and '.join(models)}")
    if hub_file is not None:
        if len(models) != 1:
            raise BadParameter("it names a file of the one repository that -hf gives", param_hint="--hf-file")
        models = [with_hub_file(models[0], hub_file)]
    line.models = models
    return line


def with_hub_file(repository: str, file: str) -> str:
    """As in llama.cpp, the file takes the place of a type after the colon."""
    return f"{re.sub(r':[^/]*$', '', repository)}:{file}"


def _is_choice(rest: list[str]) -> bool:
    return bool(rest) and rest[0] in _ATTENTION_CHOICES
