"""Finds and opens a model's vision tower: in the model's own safetensors, or in the mmproj file beside its GGUF.

In both, tensors go by their names in an mmproj, which unlike transformers' are the same for every family.
"""

import logging
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime_core.errors import Error, ModelError
from runtime_core.formats.checkpoint import Checkpoint, Settings
from runtime_core.formats.files import read_json
from runtime_core.formats.folder_checkpoint import OUTSIDE_THE_TEXT, FolderCheckpoint
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.formats.gguf_parts import gguf_models, mmproj_files
from runtime_core.graph import Weight

log = logging.getLogger(__name__)

# llama.cpp's name for each kind of tower, by the `model_type` of its model, and the GGUF architectures that it serves.
_KINDS = {"idefics3": "idefics3", "smolvlm": "idefics3", "gemma3": "gemma3", "gemma4": "gemma4v"}
_KINDS |= {"gemma4_unified": "gemma4uv", "qwen3_5": "qwen3vl_merger", "qwen3_5_moe": "qwen3vl_merger"}
_DECODERS = {"llama": ["idefics3"], "gemma3": ["gemma3"], "gemma4": ["gemma4v", "gemma4uv"]}
_DECODERS |= dict.fromkeys(("qwen35", "qwen35moe"), ["qwen3vl_merger"])  # noqa: RUF024
_SETTINGS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "scale_factor": "projector.scale_factor",
    "longest_edge": "preproc_image_size",
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
    **{name: name for name in ("patch_size", "image_size", "image_mean", "image_std", "spatial_merge_size")},
}
_RENAMED = {  # applied in this order
    r"^(model\.)?(language_model\.)*|(vision_(tower|model|embedder)|visual|embed_vision|multimodal_embedder)\.": "",
    r"^(encoder\.layers|blocks)\.": "v.blk.",
    r"\.linear\.": ".",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk]_norm)": r"attn_\1",
    r"attn\.qkv": "attn_qkv",
    r"self_attn\.(out|o)_proj|attn\.proj": "attn_out",
    r"layer_norm1|norm1|input_layernorm": "ln1",
    r"layer_norm2|norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.(linear_fc1|fc1|up_proj)": "ffn_up",
    r"mlp\.(linear_fc2|fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"^(embeddings\.patch_embedding|patch_embed\.proj|patch_embedder\.input_proj|patch_dense)": "v.patch_embd",
    r"^(embeddings\.position_embedding|pos_embed)\.weight": "v.position_embd.weight",
    r"^(patch_embedder\.position_embedding_table|pos_embedding)": "v.position_embd.weight",
    r"^patch_ln": "v.patch_norm.",
    r"^pos_norm": "v.patch_norm.3",
    r"^(post_layernorm|merger\.norm)": "v.post_ln",
    r"^std_": "v.std_",
    r"^connector\.modality_projection\.proj": "mm.model.fc",
    r"^multi_modal_projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
    r"^multi_modal_projector\.mm_input_projection_|^embedding_projection\.": "mm.input_projection.",
    r"^merger\.linear_fc1": "mm.0",
    r"^merger\.linear_fc2": "mm.2",
}
_NOT_FOR_IMAGES = re.compile(r"audio|\.head\.|^(mm\.)?a\.")  # SigLIP's pooling head is left in some files
_TYPE_IN_A_NAME = re.compile(
    r"mmproj|\.gguf$|(?<![a-z\d])(model|ud|qat|i1|(b?f|fp)16|fp?32|mxfp4\w*|[it]?q\d\w*|\d{5}-of-\d{5})(?![a-z\d])"
)


class TowerInFolder(FolderCheckpoint):
    """The tower among a folder's safetensors. Its settings join the model's, its own and its preprocessor's."""

    def __init__(self, model: FolderCheckpoint, config: Settings) -> None:
        super().__init__(model.path, weights=model.named_file)
        self.architecture = _KINDS[config.require("model_type", str)]
        processor = self._optional_settings("processor_config.json").get("image_processor", dict)
        preprocessing = processor or self._optional_settings("preprocessor_config.json").values
        vision: dict[str, Any] = config.require("vision_config", dict)
        stated = {**config.values, **vision, **preprocessing}
        self.settings = Settings(self.path, {name: value for name, value in stated.items() if value is not None})

    @cached_property
    def tensors(self) -> dict[str, Weight]:
        return _for_images(weight for weight in self._stored_tensors() if OUTSIDE_THE_TEXT.match(weight.name))

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        names = {name: name for name in self.tensors}
        for pattern, replacement in _RENAMED.items():
            names = {re.sub(pattern, replacement, name): stored for name, stored in names.items()}
        return names


class Mmproj(GGUFCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        values = self.settings.values
        kind = values.get("clip.vision.projector_type") or values.get("clip.projector_type")
        if self.architecture != "clip" or not isinstance(kind, str):
            raise ModelError(f"{path} is no mmproj for images", remedy="give the file whose name has mmproj in it")
        self.architecture = kind
        self.settings = Settings(path, values, {name: f"clip.vision.{key}" for name, key in _SETTINGS.items()})

    @cached_property
    def tensors(self) -> dict[str, Weight]:
        return _for_images(super().tensors.values())

    def stored_name(self, name: str) -> str:
        return name

    def misfit(self, model: Checkpoint) -> str | None:
        """Say why this cannot be the model's tower, if it cannot."""
        if self.architecture not in _DECODERS.get(model.architecture, ()):
            return f"its tower is of the kind {self.architecture!r:.40}, and the model is a {model.architecture}"
        gives, takes = self.settings.get("clip.vision.projection_dim", int), model.settings.get("hidden_size", int)
        return f"it gives rows of {gives}, and the model takes {takes}" if gives and gives != takes else None


def open_tower(model: Checkpoint, mmproj: str | os.PathLike[str] | None = None) -> Checkpoint | None:
    """Open the named mmproj, or else find the model's tower. Returns None if it has none."""
    if mmproj is not None:
        named = Mmproj(Path(os.path.expanduser(mmproj)))
        if misfit := named.misfit(model):
            raise ModelError(f"{named.path} is not for {model.path}: {misfit}", remedy="use the model's own mmproj")
        return named
    if isinstance(model, FolderCheckpoint):
        config = Settings(model.settings.path, read_json(model.settings.path))
        has_tower = config.get("model_type", str) in _KINDS and "vision_config" in config.values
        tower = TowerInFolder(model, config) if has_tower else None
        return tower if tower and tower.tensors else None  # a copy for text may keep the tower's settings
    if isinstance(model, GGUFCheckpoint) and model.architecture in _DECODERS:
        for path in _candidates(model):
            try:
                if not (found := Mmproj(path)).misfit(model):
                    return found
            except Error as error:
                log.warning("%s is passed over: %s", path.name, error)
    return None


def _candidates(model: GGUFCheckpoint) -> list[Path]:
    """The mmproj files that their names tie to the model, the smallest first.

    A folder may hold many models. Another's mmproj could fit in size, and would give nonsense without an error.
    """
    if fetched := model.fetch_mmproj():
        return [fetched]
    folder = Path(os.path.abspath(model.path)).parent
    tied = _tied_in(folder, _stem(model.path.name))
    if not tied and not _stem(folder.name):  # a repository may keep each type in a folder of its own
        tied = _tied_in(folder.parent, _stem(model.path.name))
    return sorted(tied, key=os.path.getsize)


def _tied_in(folder: Path, stem: str) -> list[Path]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    is_alone = {_stem(name) for name in gguf_models(names)} <= {stem}
    tied = [folder / name for name in mmproj_files(names) if _stem(name) == stem or (is_alone and not _stem(name))]
    return list(filter(Path.is_file, tied))


def _stem(name: str) -> str:
    """A file's name without its type, its part and the word mmproj."""
    return re.sub(r"\W|_", "", _TYPE_IN_A_NAME.sub("", name.lower()))


def _for_images(weights: Iterable[Weight]) -> dict[str, Weight]:
    return {weight.name: weight for weight in weights if not _NOT_FOR_IMAGES.search(weight.name)}
