"""What is measured, and in which order: first what the targets need."""

from argparse import Namespace
from dataclasses import dataclass, field

from benchmarks.shapes import SHAPES, Shape


@dataclass(frozen=True)
class Case:
    """One timing. Its rate is that of decode, or with no `steps` that of prefill."""

    name: str
    prompt: int
    steps: int = 0
    sequences: int = 1


@dataclass(frozen=True)
class Contender:
    """runtime-core with these backend options and this draft, or else transformers."""

    name: str
    options: dict[str, object] = field(default_factory=dict, compare=False)
    draft: str | None = None


@dataclass(frozen=True)
class Model:
    """Random weights, named as in 8B-F16, or with no `shape` a folder or a hub id."""

    name: str
    shape: Shape | None = None
    file_type: str = "F16"

    @classmethod
    def random(cls, name: str) -> "Model":
        shape, _, file_type = name.rpartition("-")
        return cls(name, SHAPES[shape], file_type)


@dataclass(frozen=True, eq=False)
class Stage:
    """Contenders that are loaded together and take turns. The first has every case, and is compared with the others."""

    title: str
    model: Model
    cases: dict[Contender, list[Case]]


OURS = Contender("runtime-core")
NO_GRAPHS = Contender("graphs off", {"graphs": "off"})
NO_DEPENDENT_LAUNCH = Contender("dependent launch off", {"dependent_launch": "off"})
TRANSFORMERS = Contender("transformers")
# The n-gram draft has no graph of its own, so one entry is one graph for each model.
KEYED_GRAPHS = Contender("shape-keyed graphs", {"graphs": "on"}, draft="ngram")
ONE_GRAPH = Contender("one graph", {"graphs": "on", "graph_cache_entries": 1}, draft="ngram")

DECODE, DRAFTED = "Decode", "Decode with a draft"
MODELS = ("1.7B-F16", "8B-F16", "8B-Q4_0", "8B-Q4_K_M", "30B-A3B-Q4_K_M", "27B-Q4_K_M", "8B-BF16", "8B-Q8_0")
_SHORT_PROMPT = 4  # 128 of these fit in one step, so a batch's sequences begin to decode together


def prefill_name(tokens: int) -> str:
    return f"Prefill of {tokens:,}"


def make_plan(settings: Namespace, offered: frozenset[str]) -> list[Stage]:
    """`offered` are the device's backend options."""
    steps, depth = settings.new_tokens, max(settings.prompt_tokens)
    short = max(2, steps // 4)
    decode = Case(DECODE, _SHORT_PROMPT, steps)
    prefills = [Case(prefill_name(tokens), tokens) for tokens in sorted(settings.prompt_tokens, reverse=True)]
    deep = Case(f"Decode after {depth:,}", depth, short)
    batches = [Case(f"Batch of {size}", _SHORT_PROMPT, short, size) for size in sorted(settings.batch_sizes)]
    everything = [decode, *prefills, deep, *batches]
    switched_off = {NO_GRAPHS: [decode, deep, batches[-1]]}
    if offered >= NO_DEPENDENT_LAUNCH.options.keys():
        switched_off[NO_DEPENDENT_LAUNCH] = [decode]

    if settings.model:  # each size of batch would be compiled apart, which takes minutes
        theirs = [decode, *prefills, deep] if settings.compile else everything
        return [Stage(settings.model, Model(settings.model), {OURS: everything, **switched_off, TRANSFORMERS: theirs})]

    stages, last = [], []
    for model in map(Model.random, settings.models):
        name, shape = model.name, model.shape
        if model.file_type != "F16" or shape.architecture != "qwen3":
            stages.append(Stage(name, model, {OURS: everything}))
            continue
        if shape.tied:  # the small model, in which launches weigh most
            stages.append(Stage(name, model, {OURS: everything, **switched_off}))
            beside = {OURS: [decode, *prefills], TRANSFORMERS: [decode, *prefills]}
        else:
            drafted = [Case(DRAFTED, 2 * steps, 2 * steps)]
            stages.append(Stage(name, model, {OURS: everything, TRANSFORMERS: prefills}))
            stages.append(Stage(f"{name} with a draft", model, {KEYED_GRAPHS: drafted, ONE_GRAPH: drafted}))
            beside = {OURS: [decode], NO_GRAPHS: [decode], TRANSFORMERS: [decode]}
        last.append(Stage(f"{name} beside transformers", model, beside))  # compiling its decode is slow
    return stages + last
