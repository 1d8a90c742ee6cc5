"""What every tower does: cut a picture into pieces and patches, encode those, merge neighbours, and project them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from runtime_core.errors import ModelError
from runtime_core.formats import Checkpoint, Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.graph.quants import Floats
from runtime_core.vision.towers.builder import TowerBuilder

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which preprocessor_config.json uses too
_MOST_PATCHES = 2**16


@dataclass(frozen=True, eq=False)
class Piece:
    """A picture or one tile of it, which the tower encodes in one pass. It becomes a `grid` of the decoder's rows."""

    pixels: NDArray[np.uint8]  # [height, width, 3]
    grid: tuple[int, int]
    digest: bytes

    @property
    def rows(self) -> int:
        return self.grid[0] * self.grid[1]


class Tower(ABC):
    """One family's way from a picture to rows. The constructor reads nothing, so that text never depends on it."""

    defaults: ClassVar[Mapping[str, Any]]  # of the settings
    in_template: ClassVar[str]  # what the chat template writes for an image
    placeholder: ClassVar[str]  # the token in whose place each row stands

    def __init__(self, files: Checkpoint, model: Checkpoint) -> None:
        self.files = files
        self.model = model
        keys = files.settings.stored_names
        self.settings = files.settings.with_defaults({keys.get(name, name): x for name, x in self.defaults.items()})

    def sees_both_ways(self, attention: ops.Attention) -> bool:
        """Whether a piece's rows see one another in this layer of the decoder."""
        return False

    def rope_axes(self, pairs: int) -> NDArray[np.intp] | None:
        """For each pair in a head of the decoder, the axis of (time, row, column) that turns it, if there are three."""
        return None

    @property
    @abstractmethod
    def merge(self) -> int:
        """The patches along each side of a square that becomes one row."""

    @property
    @abstractmethod
    def most_patches(self) -> int: ...

    @abstractmethod
    def split(self, picture: Image) -> list[str | Piece]:
        """The texts and the pieces that stand for a picture in a prompt."""

    @abstractmethod
    def encoder(self, build: TowerBuilder) -> Node:
        """Build the graph that has a row for each patch."""

    @abstractmethod
    def projector(self, build: TowerBuilder) -> Node:
        """Build the graph from the `merged` rows to the decoder's."""

    @abstractmethod
    def inputs(self, piece: Piece) -> dict[str, Floats]:
        """The rows of the encoder's inputs, with the patches in reading order."""

    def merged(self, squares: Floats) -> Floats:
        """Make one row of each square, given as [squares, patches, width]."""
        return squares.reshape(len(squares), -1)

    def check(self) -> None:
        """Raise if the settings are damaged, or ask for what is not supported."""
        for name in ("hidden_act", "hidden_activation"):
            if (stated := self.settings.get(name, str)) not in (None, "gelu_pytorch_tanh"):
                raise unsupported(self.files.path, f"the activation {stated!r:.60} in its tower", "gelu_pytorch_tanh")
        if self.settings.get("do_pan_and_scan", bool) or self.settings.get("do_resize", bool) is False:
            raise unsupported(self.files.path, "pan and scan, or pictures that are not resized", "plain resizing")
        if self.most_patches > _MOST_PATCHES or self.patch_size > 256:
            raise unsupported(self.files.path, f"{self.most_patches:,} patches", f"at most {_MOST_PATCHES:,}")
        if self.settings.get("resample", int) not in range(6):
            raise self.settings.wrong("resample", "one of Pillow's filters")
        _ = self._levels

    def size(self, name: str) -> int:
        return self.settings.positive(name, int)

    @property
    def patch_size(self) -> int:
        return self.size("patch_size")

    @property
    def heads(self) -> int:
        heads = self.size(
            "num_heads" if self.settings.get("num_attention_heads", int) is None else "num_attention_heads"
        )
        if self.size("hidden_size") % (4 * heads):
            raise self.settings.wrong("hidden_size", f"a multiple of four times the {heads} heads")
        return heads

    def preprocessing(self, name: str) -> Settings:
        """A group of settings for which transformers' own default belongs to an older model."""
        if (values := self.settings.get(name, dict)) is None:
            raise ModelError(
                f"{self.files.path} has no {name} for images", remedy="download its preprocessor_config.json"
            )
        return Settings(self.settings.path, values)

    def resized(self, picture: Image, width: int, height: int) -> Image:
        return picture.resize((width, height), self.settings.get("resample", int))

    def piece(self, picture: Image) -> Piece:
        side = self.patch_size * self.merge
        pixels = np.asarray(picture)
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
        return Piece(pixels, (picture.height // side, picture.width // side), digest)

    def patch_grid(self, piece: Piece) -> tuple[int, int]:
        return piece.grid[0] * self.merge, piece.grid[1] * self.merge

    def patches(self, piece: Piece, *, channels_last: bool = False) -> Floats:
        """Each patch's normalised values. Cutting them here makes the first convolution a `Linear`."""
        (rows, columns), size = self.patch_grid(piece), self.patch_size
        cut = piece.pixels.reshape(rows, size, columns, size, 3).transpose(0, 2, 1, 3, 4).reshape(rows * columns, -1, 3)
        factors, terms = self._levels
        values = cut * factors + terms if channels_last else cut.swapaxes(1, 2) * factors[:, None] + terms[:, None]
        return np.ascontiguousarray(values, np.float32).reshape(len(cut), -1)

    @cached_property
    def _levels(self) -> tuple[Floats, Floats]:
        """The factor and the term of each channel."""
        settings = self.settings
        mean, deviation = (np.array(settings.list_of(name, float), np.float32) for name in ("image_mean", "image_std"))
        if {len(mean), len(deviation)} - {1, 3} or not (deviation > 0).all():
            raise settings.wrong("image_std", "three positive numbers, beside three of image_mean")
        if settings.get("do_normalize", bool) is False:
            mean, deviation = np.zeros(1, np.float32), np.ones(1, np.float32)
        rescales = settings.get("do_rescale", bool) is not False
        factor = settings.positive("rescale_factor", float, 1 / 255) if rescales else 1
        return (factor / deviation).astype(np.float32), (-mean / deviation).astype(np.float32)


def axial_turns(coordinates: NDArray[Any], head_size: int, base: float) -> Floats:
    """`Rotary`'s rows for patches at `coordinates`, [2, patches]. Each of the two axes turns half of a head's pairs."""
    frequencies = (base ** -np.linspace(0, 1, head_size // 4, endpoint=False)).astype(np.float32)
    angles = np.hstack([axis.astype(np.float32)[:, None] * frequencies for axis in coordinates])
    return np.hstack([np.cos(angles), np.sin(angles)])
