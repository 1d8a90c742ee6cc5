"""All that `LLM` needs for images, in the order in which it loads a model and then prepares its requests."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from runtime_core.backend import DeviceOptions
from runtime_core.engine.sequence import Span
from runtime_core.errors import Error, ModelError, OptionError, PromptError, PromptTooLong, cause_of
from runtime_core.formats import Checkpoint
from runtime_core.formats.tower_files import open_tower
from runtime_core.graph import LOGITS, Graph, WeightType, ops
from runtime_core.scheduler import Scheduler
from runtime_core.text import Tokenizer
from runtime_core.text.images import IMAGE_MARK
from runtime_core.vision.decoder import ImageInputs, check_tower, with_images
from runtime_core.vision.encoder import Encoder
from runtime_core.vision.recent import Recent
from runtime_core.vision.towers import TOWERS, Piece, Tower

log = logging.getLogger(__name__)

Mmproj = str | os.PathLike[str] | bool | None
Parts = list[str | Piece]

_KEPT_BYTES = 2**27  # of resized pictures, since every turn of a chat sends them again


class Vision:
    """A model's ability to see, or the reason why it cannot.

    Unless the user asked for images with `mmproj`, nothing about them may keep the model from answering text.
    """

    def __init__(self, checkpoint: Checkpoint, mmproj: Mmproj, quantize: WeightType | None) -> None:
        if not isinstance(mmproj, str | os.PathLike | bool | None) or mmproj == "":
            raise OptionError(f"mmproj is {mmproj!r:.60}", remedy="give a GGUF file's path, True or False")
        self._checkpoint = checkpoint
        self._mmproj = mmproj
        self._quantize = quantize
        self._tower: Tower | None = None
        self._why_not = "images are turned off", "leave out mmproj=False (--no-mmproj)"
        self._split: Recent[Parts] = Recent(_KEPT_BYTES, lambda parts: sum(x.pixels.nbytes for x in _pieces(parts)))
        if mmproj and mmproj is not True:  # a wrong file is refused before the model is downloaded
            self._open()

    @property
    def sees(self) -> bool:
        return self._tower is not None

    def graphs(self, graph: Graph) -> tuple[Graph, Graph | None]:
        """Return the decoder's graph, and one to prefer if its devices have kernels for all that it adds."""
        if self._mmproj is not False and not self._tower:
            self._open()
        if not self._tower:
            return graph, None
        self._graph, self._extended = graph, with_images(graph, self._tower)
        self._vocab_size = graph.outputs[LOGITS].width
        self._is_two_way = bool(self._extended.find(ops.SpanAttention))
        tower = self._tower
        self._check = cache(lambda: check_tower(tower, graph))
        if self._mmproj:
            self._check()
        return (self._extended, None) if self._mmproj else (graph, self._extended)

    def load(self, scheduler: Scheduler, options: DeviceOptions) -> ImageInputs | None:
        """Return what gives the loaded decoder its images, if it takes any."""
        if self._tower and scheduler.graph is not self._extended:
            self._tower = None
            cause = f"{scheduler.name} lacks kernels that images need, so the model was loaded for text alone"
            self._why_not = cause, "load it with mmproj=True (--mmproj-auto), which is slower, or use another device"
            log.info(cause)
        if not self._tower:
            return None
        self._step_tokens = scheduler.limits.tokens
        placement = scheduler.runners[-1].device.placement
        encoder = Encoder(self._tower, placement, options, quantize=self._quantize, width=self._graph.cuts[0].width)
        return ImageInputs(self._graph, self._tower, encoder)

    def parts(self, prompt: str, images: list[Any], context: int) -> Parts:
        """Cut a prompt at its images' marks, and put in their places the texts and pieces that stand for them."""
        if not self._tower:
            cause, remedy = self._why_not
            raise PromptError(f"the conversation has an image, but {cause}", remedy=remedy)
        self._check()
        # The template has written its own text for an image before the mark, unless the message is not a user's.
        texts = re.split(rf"(?:{re.escape(self._tower.in_template)}(\s*))?{IMAGE_MARK.pattern}", prompt)
        if lost := set(range(len(images))) - set(map(int, texts[2::3])):
            raise PromptError(
                f"the chat template leaves out image {min(lost) + 1}", remedy="put it in a user's message"
            )
        parts: Parts = [texts[0]]
        for space, index, text in zip(texts[1::3], map(int, texts[2::3]), texts[3::3], strict=True):
            parts += [*self._parts_of(images[index], f"image {index + 1}"), (space or "") + text]
            if (rows := sum(piece.rows for piece in _pieces(parts))) > context:  # before more are decoded
                cause = f"the images take at least {rows} tokens, but the context holds {context}"
                raise PromptTooLong(cause, remedy="send fewer, or raise ctx_size (--ctx-size)")
        return parts

    def tokens(
        self, parts: Parts, tokenizer: Tokenizer, encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[Span]]:
        """Return a prompt's tokens, with a placeholder for each row of its images, and where those lie."""
        tokens: list[int] = []
        spans = []
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            if self._is_two_way and part.rows > self._step_tokens:
                cause = f"an image takes {part.rows} tokens in one step, which holds {self._step_tokens}"
                raise PromptError(cause, remedy="raise max_step_tokens (--max-step-tokens)")
            tokens += encode(text)
            spans.append(Span(len(tokens), len(tokens) + part.rows, part.digest, self._is_two_way, part))
            tokens += [self._placeholder(tokenizer)] * part.rows
            text = ""
        return tokens + encode(text), spans

    def text(self, parts: Parts, tokenizer: Tokenizer) -> str:
        placeholder = tokenizer.token_bytes(self._placeholder(tokenizer), special=True).decode(errors="replace")
        return "".join(part if isinstance(part, str) else placeholder * part.rows for part in parts)

    def _placeholder(self, tokenizer: Tokenizer) -> int:
        """Some files lack the token. Any other will do, since its embedding is replaced."""
        assert self._tower
        token = tokenizer.token_id(self._tower.placeholder) or 0
        return token if token < self._vocab_size else 0

    def _parts_of(self, image: Any, what: str) -> Parts:
        from runtime_core.vision.pictures import decode  # Pillow is slow to import

        def split() -> Parts:
            assert self._tower
            return self._tower.split(decode(image, what))

        return self._split.get(hashlib.sha256(image).digest(), split) if isinstance(image, bytes) else split()

    def _open(self) -> None:
        model = self._checkpoint
        beside = "put its mmproj beside it, or name that with mmproj (--mmproj)"
        try:
            files = open_tower(model, None if isinstance(self._mmproj, bool) else self._mmproj)
            if files is None:
                remedy = (
                    f"if the model is one that sees, {beside}" if model.format == "gguf" else "use a model that sees"
                )
                raise ModelError("the model has no vision tower that is supported", remedy=remedy)
            self._tower = TOWERS[files.architecture](files, model)
        except Error as error:
            if self._mmproj:
                raise
            self._why_not = cause_of(error), error.remedy


def _pieces(parts: Parts) -> Iterator[Piece]:
    return (part for part in parts if isinstance(part, Piece))
