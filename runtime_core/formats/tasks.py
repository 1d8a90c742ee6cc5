"""Tells from a checkpoint's settings whether the model generates text, embeds it, or reranks documents."""

from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from runtime_core.formats.checkpoint import Checkpoint, Settings, damaged
from runtime_core.formats.files import parse_json, read_text

Task = Literal["generate", "embed", "rerank"]

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}  # by `pooling_type`, where 0 is none
MODULES = "modules.json"


class Module(NamedTuple):
    """A stage of a sentence-transformers model."""

    kind: str  # its class's name, such as "Pooling"; a class of another library keeps its whole path
    folder: str  # within the model's


def task_of(checkpoint: Checkpoint) -> Task:
    if checkpoint.format == "gguf":
        pooling = GGUF_POOLINGS.get(checkpoint.settings.count("pooling_type"))
        is_encoder = checkpoint.architecture in ("bert", "gemma-embedding")
        if pooling == "rank" or (is_encoder and "cls.output.weight" in checkpoint.tensors):
            return "rerank"
        return "embed" if pooling or is_encoder else "generate"
    if checkpoint.format != "safetensors":
        return "generate"
    kinds = {module.kind for module in read_modules(checkpoint.path)}
    if "Pooling" in kinds:
        return "embed"
    if "LogitScore" in kinds or "ForSequenceClassification" in str(checkpoint.settings.values.get("architectures")):
        return "rerank"
    return "embed" if checkpoint.architecture in ENCODERS else "generate"


def read_modules(folder: Path) -> list[Module]:
    """The stages that a sentence-transformers folder lists. Any other folder has none."""
    path = folder / MODULES
    if not path.exists():
        return []
    modules = []
    for entry in Settings(path, parse_json(path, f'{{"modules": {read_text(path)}}}')).list_of("modules", dict):
        kind, inside = (Settings(path, entry).require(key, str) for key in ("type", "path"))
        if not inside.isprintable() or PurePosixPath(inside).name != inside or inside == "..":
            raise damaged(path, "it names a module outside its folder")
        modules.append(Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, inside))
    return modules
