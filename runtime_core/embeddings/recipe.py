"""What a model's files say about using it: its pooling, later stages, prompts and longest text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runtime_core.embeddings.heads import POOLINGS, Dense, FirstValues, Stage, normalised
from runtime_core.errors import ModelError
from runtime_core.formats import Checkpoint, Settings
from runtime_core.formats.checkpoint import damaged, unsupported
from runtime_core.formats.files import read_json
from runtime_core.formats.safetensors_file import read_safetensors
from runtime_core.formats.tasks import GGUF_POOLINGS, MODULES, Module, read_modules
from runtime_core.graph import WEIGHT_TYPES

# Older files have a flag for each pooling. This is also the order in which several are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_KNOWN = "a Transformer in the main folder, then LogitScore, or Pooling with any Dense and Normalize modules"
_TOKENIZER_KEYWORDS = ("max_length", "truncation", "padding", "padding_side", "pad_to_multiple_of", "logits_to_keep")
_NO_LIMIT = 2**31  # transformers writes 1e30 for a tokenizer that has no longest text


@dataclass(frozen=True, kw_only=True)
class Recipe:
    poolings: tuple[str, ...]  # whose results are joined
    pools_prompt: bool = True
    stages: tuple[Module, ...] = ()  # after the pooling
    dimensions: int = 0  # how many of a vector's values are kept after the stages, or 0 for all
    score_tokens: list[int] = field(default_factory=list)  # those for "yes" and "no", if their logits are the score
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    longest_text: int | None = None
    cuts_start: bool = False  # whether a text that is too long should lose its start
    lowercase: bool = False
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # for a reranker's chat template
    pair_template: str | None = None  # a GGUF reranker's prompt, with {query} and {document} in it

    @classmethod
    def read(cls, checkpoint: Checkpoint, usual_pooling: str) -> "Recipe":
        if checkpoint.format == "gguf":
            stated = GGUF_POOLINGS.get(checkpoint.settings.count("pooling_type"))
            is_usual = stated in (None, "rank") or "cls.output.weight" in checkpoint.tensors
            template = checkpoint.settings.get("tokenizer.chat_template.rerank", str)
            return cls(poolings=(usual_pooling if is_usual else str(stated),), pair_template=template)
        folder = checkpoint.path
        general = _optional(folder / "config_sentence_transformers.json")
        transformer = _optional(folder / "sentence_bert_config.json")
        prompts = {name: text or "" for name, text in (general.get("prompts", dict) or {}).items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise general.wrong("prompts", "a text for each name")
        if (default := general.get("default_prompt_name", str)) and default not in prompts:
            raise general.wrong("default_prompt_name", "the name of one of its prompts")
        processing = Settings(transformer.path, transformer.get("processing_kwargs", dict) or {})
        tokenizer = _optional(folder / "tokenizer_config.json")
        recipe = cls(
            poolings=(usual_pooling,),
            prompts=prompts,
            default_prompt=prompts.get(default, ""),
            dimensions=general.count("truncate_dim"),
            longest_text=_keywords_limit(processing) or transformer.count("max_seq_length") or _own_limit(tokenizer),
            cuts_start=tokenizer.get("truncation_side", str) == "left",
            lowercase=bool(transformer.get("do_lower_case", bool)),
            template_arguments={"add_generation_prompt": False, **(processing.get("chat_template", dict) or {})},
        )
        modules = read_modules(folder)
        uses_template = "message" in (transformer.get("modality_config", dict) or {})
        if uses_template and any(module.kind == "Pooling" for module in modules):
            raise unsupported(folder, "a chat template around the texts to embed", "plain texts, after a prompt")
        return recipe._with_modules(folder, modules) if modules else recipe

    def read_stages(self, folder: Path, width: int) -> list[Stage]:
        """Read the weights of the stages after the pooling, which gives vectors of this width."""
        stages: list[Stage] = []
        for module in self.stages:
            stages.append(normalised if module.kind == "Normalize" else _read_dense(folder / module.folder, width))
            width = output_width(stages, width)
        return [*stages, FirstValues(min(width, self.dimensions))] if self.dimensions else stages

    def _with_modules(self, folder: Path, modules: list[Module]) -> "Recipe":
        match [module for module in modules if module.kind != "Dropout"]:
            case [("Transformer", "")]:
                return self
            case [("Transformer", ""), ("LogitScore", inside)]:
                settings = _required(folder / inside / "config.json")
                tokens = [settings.require("true_token_id", int), *settings.list_of("false_token_id", int)[:1]]
                return replace(self, score_tokens=tokens)
            case [("Transformer", ""), ("Pooling", inside), *stages] if all(
                stage.kind in ("Dense", "Normalize") for stage in stages
            ):
                settings = _required(folder / inside / "config.json")
                pools_prompt = settings.get("include_prompt", bool) is not False
                return replace(self, poolings=_poolings(settings), pools_prompt=pools_prompt, stages=tuple(stages))
        raise unsupported(folder / MODULES, f"the modules {', '.join(kind for kind, _ in modules):.200}", _KNOWN)


def output_width(stages: Iterable[Stage], width: int) -> int:
    """The width of a vector after these stages."""
    for stage in stages:
        if isinstance(stage, Dense):
            width = len(stage.weight)
        elif isinstance(stage, FirstValues):
            width = stage.count
    return width


def _keywords_limit(processing: Settings) -> int:
    """The longest text among the keywords that are saved for the tokenizer's calls."""
    keywords = (processing.get("common", dict) or {}) | (processing.get("text", dict) or {})
    if unknown := keywords.keys() - set(_TOKENIZER_KEYWORDS):
        raise unsupported(processing.path, f"the keyword {min(unknown)!r:.60}", ", ".join(_TOKENIZER_KEYWORDS))
    return Settings(processing.path, keywords).count("max_length")


def _own_limit(tokenizer: Settings) -> int | None:
    stated = tokenizer.get("model_max_length", float) or 0
    return int(stated) if 1 <= stated < _NO_LIMIT else None


def _poolings(settings: Settings) -> tuple[str, ...]:
    flagged = [name for flag, name in _POOLING_FLAGS.items() if settings.get(flag, bool)]
    names = settings.list_of("pooling_mode", str) or flagged or ["mean"]
    if unknown := set(names) - set(POOLINGS):
        raise unsupported(settings.path, f"the pooling {min(unknown)!r:.60}", ", ".join(POOLINGS))
    return tuple(names)


def _read_dense(folder: Path, width: int) -> Dense:
    settings = _required(folder / "config.json")
    activation = (settings.get("activation_function", str) or "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise unsupported(settings.path, f"the activation {activation!r:.60}", "Tanh or Identity")
    if settings.get("use_residual", bool) or settings.get("module_input_name", str) not in (None, "sentence_embedding"):
        raise unsupported(settings.path, "a residual or another input", "a plain layer on the pooled vector")
    path = folder / "model.safetensors"
    if not path.exists() and (folder / "pytorch_model.bin").exists():
        raise ModelError(f"{folder} has only pickled weights, which can run code", remedy="save them as safetensors")
    outputs = settings.positive("out_features", int)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, width)}
    if settings.get("bias", bool) is not False:
        shapes["linear.bias"] = (outputs,)
    tensors = read_safetensors(path)
    if {name: each.shape for name, each in tensors.items() if each.type.name in WEIGHT_TYPES} != shapes:
        raise damaged(path, f"it should hold floats of the shapes {shapes}")
    bias = tensors["linear.bias"].to_float()[0] if "linear.bias" in shapes else 0.0
    return Dense(tensors["linear.weight"].to_float(), bias, tanh=activation == "Tanh")


def _required(path: Path) -> Settings:
    return Settings(path, read_json(path))


def _optional(path: Path) -> Settings:
    return _required(path) if path.exists() else Settings(path, {})
