"""Reads a LoRA adapter, as PEFT or llama.cpp saves it, and refuses the kinds that need more than two matrices."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runtime_core.errors import ModelError, OptionError, UnsupportedError
from runtime_core.formats.checkpoint import Settings
from runtime_core.formats.files import read_json
from runtime_core.formats.gguf_file import read_gguf
from runtime_core.formats.locate import ADAPTER_CONFIG, ModelSource, as_hub_id
from runtime_core.formats.safetensors_file import read_safetensors
from runtime_core.graph import WEIGHT_TYPES, Weight

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MOST_RANK = 1024
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.\w+)?\.weight")
_GGUF_TENSOR = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<side>[ab])")
_FROZEN_COPY = re.compile(r"(?:base_model\.model\.)?(.*(?:embed_tokens|lm_head))(?:\.base_layer)?\.weight")
# The settings of PEFT that change what an adapter computes, each with what it stands for.
_OTHER_KINDS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "lora_bias": "biases of its own",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted experts",
    "trainable_token_indices": "trained embeddings",
}
# With these, PEFT changes the base's weights as it loads the adapter.
_INITIALISATIONS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Pair(NamedTuple):
    """An adapter adds `factor * up @ down` to a module's matrix."""

    down: Weight
    up: Weight
    factor: float


@dataclass(frozen=True, kw_only=True)
class AdapterFiles:
    path: Path
    pairs: Mapping[str, Pair]  # by the name of the matrix that each adapts, as this format has it
    gguf_architecture: str | None  # None for PEFT's format
    base_name: str | None  # of the model that it says it was trained on
    copies: Mapping[str, Weight]  # of the base's embedding and head, which PEFT saves if it adapts either


def open_adapter(source: ModelSource) -> AdapterFiles:
    """Open a PEFT folder or one of its files, a GGUF file, or a hub id, which is downloaded."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise OptionError(f"an adapter is {source!r:.60}", remedy="give a PEFT folder, a GGUF file or a hub id")
    path = Path(os.path.expanduser(source))
    if not os.path.lexists(path):
        from runtime_core.formats.hub.adapter import download_adapter  # the hub's client is slow to import

        path = download_adapter(as_hub_id(source))
    if path.is_dir():
        ggufs = [] if (path / ADAPTER_CONFIG).exists() else list(path.glob("*.gguf"))
        return _read_gguf(ggufs[0]) if len(ggufs) == 1 else _read_peft(path / ADAPTER_WEIGHTS)
    if path.suffix in (".json", ".bin"):
        return _read_peft(path.with_name(ADAPTER_WEIGHTS))
    return _read_peft(path) if path.suffix == ".safetensors" else _read_gguf(path)


def other_kind(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the adapter {path} has {what}, which is not supported",
        remedy="merge it into its base with PEFT's merge_and_unload, and load that model",
    )


def _read_peft(weights: Path) -> AdapterFiles:
    folder = weights.parent
    if not (folder / ADAPTER_CONFIG).exists():
        raise ModelError(f"{folder} has no {ADAPTER_CONFIG}", remedy="give a PEFT adapter's folder, or a GGUF adapter")
    settings = Settings(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG))
    _refuse_other_kinds(settings)
    if not weights.exists() and (folder / "adapter_model.bin").exists():
        raise ModelError(f"{folder} has only pickled weights, which can run code", remedy="save them as safetensors")
    tensors = read_safetensors(weights)
    copies = {f"{copy[1]}.weight": tensors.pop(name) for name in [*tensors] if (copy := _FROZEN_COPY.fullmatch(name))}
    if trained := [name for name in settings.list_of("modules_to_save", str) if any(name in each for each in copies)]:
        raise other_kind(folder, f"a trained copy of {trained[0]!r:.40} (modules_to_save)")
    alphas = Settings(settings.path, settings.get("alpha_pattern", dict) or {})
    power = 0.5 if settings.get("use_rslora", bool) else 1

    def factor(module: str, rank: int) -> float:
        try:
            key = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error:
            raise settings.wrong("alpha_pattern", "keyed by names or regular expressions") from None
        alpha = settings.positive("lora_alpha", float, 8.0) if key is None else alphas.positive(key, float)
        return float(alpha / rank**power)

    return AdapterFiles(
        path=folder,
        pairs=_pairs(folder, tensors, _PEFT_TENSOR, factor),
        gguf_architecture=None,
        base_name=settings.get("base_model_name_or_path", str),
        copies=copies,
    )


def _refuse_other_kinds(settings: Settings) -> None:
    folder = settings.path.parent
    if (kind := settings.require("peft_type", str)) != "LORA":
        raise other_kind(folder, f"the peft_type {kind!r:.40}")
    for name, what in _OTHER_KINDS.items():
        if settings.values.get(name):
            raise other_kind(folder, f"{what} ({name})")
    if (start := str(settings.values.get("init_lora_weights")).lower()).startswith(
        _INITIALISATIONS_THAT_CHANGE_THE_BASE
    ):
        raise other_kind(folder, f"a changed base (init_lora_weights is {start!r:.40})")


def _read_gguf(path: Path) -> AdapterFiles:
    metadata, tensors = read_gguf(path)
    settings = Settings(path, metadata)
    if settings.get("general.type", str) != "adapter":
        raise ModelError(f"{path} is not an adapter", remedy="give one from llama.cpp's convert_lora_to_gguf.py")
    if (kind := settings.get("adapter.type", str)) != "lora":
        raise other_kind(path, f"the adapter.type {kind!r:.40}")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise other_kind(path, "activated LoRA")
    alpha = settings.get("adapter.lora.alpha", float) and settings.positive("adapter.lora.alpha", float)
    return AdapterFiles(
        path=path,
        pairs=_pairs(path, tensors, _GGUF_TENSOR, lambda module, rank: alpha / rank if alpha else 1),
        gguf_architecture=settings.require("general.architecture", str),
        base_name=settings.get("general.base_model.0.name", str),
        copies={},
    )


def _pairs(
    path: Path, tensors: Mapping[str, Weight], pattern: re.Pattern[str], factor: Callable[[str, int], float]
) -> dict[str, Pair]:
    """Pair up the tensors. `factor` takes a module's name and its rank."""
    sides: dict[str, dict[str, Weight]] = {}
    for name, weight in tensors.items():
        match = pattern.fullmatch(name)
        if not match or len(weight.shape) != 2 or name.startswith("token_embd."):
            raise other_kind(path, f"the tensor {name!r:.100}")
        if WEIGHT_TYPES.get(weight.type.name) is not weight.type:
            raise other_kind(path, f"the type {weight.type.name:.20}")
        sides.setdefault(match["module"], {})[match["side"].lower()] = weight
    if not sides or 2 * len(sides) < len(tensors):
        raise adapter_damaged(path, "it holds several adapters" if sides else "it holds no tensors")
    pairs = {}
    for module, both in sides.items():
        if len(both) < 2 or not 0 < both["a"].rows == both["b"].columns:
            raise adapter_damaged(path, f"{module!r:.100} lacks two matrices of one rank")
        if (rank := both["a"].rows) > _MOST_RANK:
            raise other_kind(path, f"the rank {rank}, above {_MOST_RANK}")
        pairs[f"{module}.weight"] = Pair(both["a"], both["b"], factor(module, rank))
    return pairs


def adapter_damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"the adapter {path} is damaged: {cause}", remedy="save or download it again")
