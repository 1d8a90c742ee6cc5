"""All that `LLM` needs for images, in the order in which it loads a model and then prepares its requests."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from runtime_core.backend import DeviceOptions
from runtime_core.engine.sequence import Span
from runtime_core.errors import ClosedError, Error, ModelError, OptionError, PromptError, PromptTooLong, cause_of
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
        self._sight: _Sight | None = None
        self._refusal = _refusal("images are turned off", "leave out mmproj=False (--no-mmproj)")
        # A wrong file is refused before the model is downloaded.
        self._named = self._open() if mmproj and mmproj is not True else None

    @property
    def sees(self) -> bool:
        return self._sight is not None

    def graphs(self, graph: Graph) -> tuple[Graph, Graph | None]:
        """Return the decoder's graph, and one to prefer if its devices have kernels for all that it adds."""
        if self._mmproj:
            self._sight = _Sight(self._named or self._open(), graph)
            self._sight.check()
        elif self._mmproj is None:
            try:
                self._sight = _Sight(self._open(), graph)
            except Error as error:
                self._refusal = _refusal(cause_of(error), error.remedy)
        del self._checkpoint, self._named  # which would keep the files mapped after the model is closed
        extended = self._sight.extended if self._sight else None
        return (extended, None) if extended and self._mmproj else (graph, extended)

    def load(self, scheduler: Scheduler, options: DeviceOptions) -> ImageInputs | None:
        """Return what gives the loaded decoder its images, if it takes any."""
        if not (sight := self._sight):
            return None
        if scheduler.graph is not sight.extended:
            cause = f"{scheduler.name} lacks kernels that images need, so the model was loaded for text alone"
            log.info(cause)
            remedy = "load it with mmproj=True (--mmproj-auto), which is slower, or use another device"
            self._refusal, self._sight = _refusal(cause, remedy), None
            return None
        # If an image's rows see one another, they must fit one step.
        self._most_whole_rows = scheduler.limits.tokens if sight.extended.find(ops.SpanAttention) else None
        placement = scheduler.runners[-1].device.placement
        encoder = Encoder(sight.tower, placement, options, quantize=self._quantize, width=sight.graph.cuts[0].width)
        return ImageInputs(sight.graph, sight.tower, encoder, on_close=self._close)

    def parts(self, prompt: str, images: list[Any], context: int) -> Parts:
        """Cut a prompt at its images' marks, and put in their places the texts and pieces that stand for them."""
        sight = self._seeing()
        sight.check()
        # The template has written its own text for an image before the mark, unless the message is not a user's.
        texts = re.split(rf"(?:{re.escape(sight.tower.in_template)}(\s*))?{IMAGE_MARK.pattern}", prompt)
        if lost := set(range(len(images))) - set(map(int, texts[2::3])):
            raise PromptError(
                f"the chat template leaves out image {min(lost) + 1}", remedy="put it in a user's message"
            )
        parts: Parts = [texts[0]]
        rows = 0
        for space, index, text in zip(texts[1::3], map(int, texts[2::3]), texts[3::3], strict=True):
            own = sight.split(images[index], f"image {index + 1}")
            parts += [*own, (space or "") + text]
            rows += sum(piece.rows for piece in _pieces(own))
            if rows > context:  # before more are decoded
                cause = f"the images take at least {rows} tokens, but the context holds {context}"
                raise PromptTooLong(cause, remedy="send fewer, or raise ctx_size (--ctx-size)")
        return parts

    def tokens(
        self, parts: Parts, tokenizer: Tokenizer, encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[Span]]:
        """Return a prompt's tokens, with a placeholder for each row of its images, and where those lie."""
        placeholder = self._seeing().placeholder(tokenizer)
        tokens: list[int] = []
        spans = []
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            if self._most_whole_rows and part.rows > self._most_whole_rows:
                cause = f"an image takes {part.rows} tokens in one step, which holds {self._most_whole_rows}"
                raise PromptError(cause, remedy="raise max_step_tokens (--max-step-tokens)")
            tokens += encode(text)
            spans.append(Span(len(tokens), len(tokens) + part.rows, part.digest, bool(self._most_whole_rows), part))
            tokens += [placeholder] * part.rows
            text = ""
        return tokens + encode(text), spans

    def text(self, parts: Parts, tokenizer: Tokenizer) -> str:
        placeholder = tokenizer.token_bytes(self._seeing().placeholder(tokenizer), special=True)
        return "".join(x if isinstance(x, str) else placeholder.decode(errors="replace") * x.rows for x in parts)

    def _seeing(self) -> "_Sight":
        if not (sight := self._sight):
            raise self._refusal()
        return sight

    def _open(self) -> Tower:
        model = self._checkpoint
        files = open_tower(model, None if isinstance(self._mmproj, bool) else self._mmproj)
        if files is None:
            with_a_file = "if the model is one that sees, name its mmproj file with mmproj (--mmproj)"
            remedy = with_a_file if model.format == "gguf" else "use a model that sees"
            raise ModelError("the model has no vision tower that is supported", remedy=remedy)
        return TOWERS[files.architecture](files, model)

    def _close(self) -> None:
        self._refusal = partial(ClosedError, "the model was closed", remedy="load the model again")
        self._sight = None


class _Sight:
    """A tower with its decoder. It holds all the weights and pictures, so that dropping it frees them."""

    def __init__(self, tower: Tower, graph: Graph) -> None:
        self.tower = tower
        self.graph = graph
        self.extended = with_images(graph, tower)
        self.check = cache(partial(check_tower, tower, graph))
        self._recent: Recent[Parts] = Recent(_KEPT_BYTES, lambda parts: sum(x.pixels.nbytes for x in _pieces(parts)))

    def split(self, image: Any, what: str) -> Parts:
        from runtime_core.vision.pictures import decode  # Pillow is slow to import

        def split() -> Parts:
            return self.tower.split(decode(image, what))

        return self._recent.get(hashlib.sha256(image).digest(), split) if isinstance(image, bytes) else split()

    def placeholder(self, tokenizer: Tokenizer) -> int:
        """Some files lack the token. Any other will do, since its embedding is replaced."""
        token = tokenizer.token_id(self.tower.placeholder) or 0
        return token if token < self.graph.outputs[LOGITS].width else 0


def _refusal(cause: str, remedy: str) -> Callable[[], Error]:
    return partial(PromptError, f"the conversation has an image, but {cause}", remedy=remedy)


def _pieces(parts: Parts) -> Iterator[Piece]:
    return (part for part in parts if isinstance(part, Piece))
