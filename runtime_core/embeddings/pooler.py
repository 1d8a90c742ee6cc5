"""Answers `LLM.embed` and `LLM.rerank`. It runs on the caller's thread, and posts the texts to the engine."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from runtime_core.embeddings.heads import normalised
from runtime_core.embeddings.model import PoolingModel
from runtime_core.embeddings.sequences import sequence_for
from runtime_core.embeddings.texts import Text, TextEncoder, pair_template
from runtime_core.engine import Engine, Scoring, Worker
from runtime_core.errors import ClosedError, PromptError
from runtime_core.graph.quants import Floats
from runtime_core.options import checks
from runtime_core.text import Tokenizer
from runtime_core.text.tokenizer import check_text

Progress = Callable[[int], object] | None

_WINDOW = 64  # texts that are posted at once. A call has two such in the queue, so a long one cannot hold others up


class Pooler:
    def __init__(self, model: PoolingModel, tokenizer: Tokenizer, worker: Worker, vocab_size: int) -> None:
        self._model = model
        self._recipe = model.recipe
        self._tokenizer = tokenizer
        self._worker = worker
        self._vocab_size = vocab_size
        self._template = None
        if model.task == "rerank" and not model.is_encoder:
            self._template = pair_template(tokenizer, model.recipe)

    def embed(
        self,
        texts: Iterable[Any],
        context: int,
        *,
        normalize: bool,
        dimensions: int | None,
        truncate: bool,
        prompt_name: str | None,
        progress: Progress,
    ) -> Floats:
        checks.flag("normalize", normalize)
        width = self._model.width
        if dimensions is not None:
            width = checks.integer("dimensions", dimensions, least=1, most=width)
        prompt = self._recipe.default_prompt
        if prompt_name is not None:
            checks.known("prompt_name", [prompt_name], self._recipe.prompts)
            prompt = self._recipe.prompts[prompt_name]
        encoded = self._encoder(context, truncate).texts(_as_list("texts", texts), prompt)
        vectors = np.ascontiguousarray(self._run(encoded, progress)[:, :width])
        for vector in vectors if normalize else ():
            vector[:] = normalised(vector)
        return vectors

    def rerank(
        self, query: str, documents: Iterable[str], context: int, *, truncate: bool, progress: Progress
    ) -> Floats:
        query, *texts = map(check_text, [query, *_as_list("documents", documents)])
        encoder = self._encoder(context, truncate)
        encoded = encoder.prompts(query, texts, self._template) if self._template else encoder.pairs(query, texts)
        return self._run(encoded, progress).ravel()

    def _encoder(self, context: int, truncate: bool) -> TextEncoder:
        checks.flag("truncate", truncate)
        return TextEncoder(
            self._tokenizer, self._recipe, vocab_size=self._vocab_size, context=context, truncate=truncate
        )

    def _run(self, texts: list[Text], progress: Progress) -> Floats:
        """Return each text's vector. However this ends, Ctrl-C included, none of them stays in the engine."""
        vectors = np.empty((len(texts), self._model.width), np.float32)
        posted: deque[Scoring] = deque()
        try:
            for index, text in enumerate(texts):
                if len(posted) <= _WINDOW and (more := texts[index + len(posted) : index + len(posted) + _WINDOW]):
                    self._post(more, posted)
                states = posted[0].rows.result()
                posted.popleft()
                vectors[index] = self._model.pool(states, len(text.tokens) - len(states))
                if progress:
                    progress(len(text.tokens))
        finally:
            if posted:
                with contextlib.suppress(ClosedError):
                    self._worker.post(lambda engine: _cancel(engine, posted))
        return vectors

    def _post(self, texts: list[Text], posted: deque[Scoring]) -> None:
        width, two_way = self._model.state_width, self._model.two_way
        sequences = [sequence_for(x, first_pooled=self._first_pooled(x), width=width, two_way=two_way) for x in texts]
        posted += sequences
        self._worker.post(lambda engine: engine.add(*sequences))

    def _first_pooled(self, text: Text) -> int:
        """The first position whose state is needed. A decoder can take the KV before it from the prefix cache."""
        last = len(text.tokens) - 1
        if self._recipe.poolings == ("lasttoken",):
            return last
        return 0 if self._recipe.pools_prompt else min(text.prompt_length, last)


def _cancel(engine: Engine, sequences: Iterable[Scoring]) -> None:
    for sequence in sequences:
        engine.cancel(sequence)


def _as_list(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
        raise PromptError(f"the {name} are {items!r:.60}", remedy=f"give a list of {name}")
    return list(items)
