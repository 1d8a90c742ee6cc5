"""The `LLM` class, which checks the options and wires the layers together."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.answers import ChatPreprocessor, Reply
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.backend.host import default_threads
from runtime_core.drafts.detection import is_only_an_mtp_head
from runtime_core.drafts.loader import DraftLoader
from runtime_core.engine import Chunk, Engine, Generation, Request, Result, Worker
from runtime_core.engine.sequence import Sequence as EngineSequence
from runtime_core.errors import ClosedError, OptionError, PromptError
from runtime_core.formats import ModelSource, open_checkpoint
from runtime_core.formats.tasks import Task, task_of
from runtime_core.graph import LOGITS, ops
from runtime_core.input_processor import InputProcessor
from runtime_core.models import Model, only_a_draft
from runtime_core.options import checks, defaults
from runtime_core.options.generation import GenerationOptions, LoRAChoice
from runtime_core.scheduler import USUAL_CONTEXT, Scheduler, candidates_by_layer, candidates_for_experts, step_tokens
from runtime_core.text import Message, TemplateSource, Tokenizer
from runtime_core.text.tokenizer import check_vocabulary
from runtime_core.tracing.timeline import Timeline
from runtime_core.vision import Vision

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from runtime_core.engine.step_inputs import StepInputs
    from runtime_core.lora import AdapterSource

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | NDArray[np.integer[Any]]
Conversation = Sequence[Message | Reply]

_TASKS = {  # for each: the model that does it, what it is to do, and how to ask for it
    "generate": ("a generative model", "generate text", "chat or generate (run, /v1/chat/completions)"),
    "embed": ("an embedding model", "embed texts", "embed (/v1/embeddings)"),
    "rerank": ("a reranker", "rerank documents", "rerank (/v1/rerank)"),
}


class LLM:
    """A model loaded on a device, from a GGUF file, a model's folder or a hub id.

    Any number of threads may use it at once, and their requests are batched together. Its `task` is "generate",
    "embed" or "rerank", as the model's files say. `adapters` has the scale of each LoRA adapter, by its name.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "auto",
        ctx_size: int | None = None,
        threads: int | None = None,
        n_gpu_layers: int | None = None,
        cpu_moe: bool | int = False,
        quantize: str | None = None,
        chat_template: TemplateSource | None = None,
        kv_type: str | None = None,
        kv_cache_bytes: int | None = None,
        prefix_cache_tokens: int | None = None,
        max_step_tokens: int = defaults.MAX_STEP_TOKENS,
        max_sequences: int = defaults.MAX_SEQUENCES,
        backend_options: Mapping[str, object] | None = None,
        trace: str | os.PathLike[str] | None = None,
        draft: ModelSource | None = None,
        draft_device: str | None = None,
        draft_strategy: str | None = None,
        mmproj: str | os.PathLike[str] | bool | None = None,
        lora: Mapping[str, AdapterSource] | None = None,
    ) -> None:
        if not isinstance(lora, Mapping | None):
            raise OptionError(f"lora is {lora!r:.60}", remedy="use a dict from names to adapters")
        if not isinstance(backend_options, Mapping | None):
            raise OptionError(f"backend_options is {backend_options!r:.60}", remedy="use a dict from names to values")
        ctx_size = _size("ctx_size", ctx_size)
        kv_cache_bytes = _size("kv_cache_bytes", kv_cache_bytes)
        if prefix_cache_tokens is not None:
            checks.integer("prefix_cache_tokens", prefix_cache_tokens, least=0)
        self.threads = default_threads() if threads is None else checks.integer("threads", threads, least=1, most=1024)
        given = dict(backend_options or {})
        options = DeviceOptions(threads=self.threads, given=given, kv_type=checks.kv_type(kv_type, given))
        checks.integer("max_step_tokens", max_step_tokens, least=1, most=2**16)
        max_sequences = checks.integer("max_sequences", max_sequences, least=1, most=2**16)

        checkpoint = open_checkpoint(model)
        if checkpoint.draft_head or is_only_an_mtp_head(checkpoint):
            raise only_a_draft(checkpoint)
        self.task = task_of(checkpoint)
        options = dataclasses.replace(options, task=self.task)
        pooling = None
        if self.task != "generate":
            from runtime_core import embeddings  # only now, so that other models start no later

            if draft is not None or mmproj or lora:
                cause = f"{checkpoint.path} is {_TASKS[self.task][0]}, which takes no draft, images or adapters"
                raise OptionError(cause, remedy="leave out draft, mmproj and lora")
            pooling = embeddings.PoolingModel(checkpoint, ctx_size=ctx_size, quantize=quantize)
        config = pooling or Model(checkpoint, ctx_size=ctx_size, quantize=quantize)
        # The tokenizer is built while the weights load. Only a damaged vocabulary is found that late.
        tokenizer = functools.cache(lambda: Tokenizer(checkpoint, chat_template=chat_template))
        if chat_template is None and checkpoint.is_downloaded:
            check_vocabulary(checkpoint)
        else:
            tokenizer()
        self.sampling_defaults = checkpoint.sampling_defaults()
        candidates = candidates_by_layer(device, config.layers, n_gpu_layers)
        experts = candidates_for_experts(cpu_moe, candidates, expert_layers=config.expert_layers)
        draft_loader = DraftLoader(
            draft,
            strategy=draft_strategy,
            device=draft_device,
            quantize=quantize,
            target=checkpoint,
            tokenizer=tokenizer,
        )
        self.draft_strategy = draft_loader.strategy
        vision = Vision(checkpoint, False if pooling else mmproj, config.quantize)
        adapters = None
        if lora and isinstance(config, Model):
            from runtime_core.lora import Adapters  # only now, so that other models start no later

            adapters = Adapters(lora, checkpoint, config)
        self.adapters: Mapping[str, float] = adapters.scales if adapters else {}
        inputs: list[StepInputs | None] = []
        # The graph is built after every other check, since it may download the weights.
        if isinstance(config, Model):
            graph = draft_loader.build(config, checkpoint)
            if adapters:
                graph, *inputs = adapters.add_to(checkpoint, graph)
            graph, for_images = vision.graphs(graph)
            self.vocab_size = vocab_size = graph.outputs[LOGITS].width
        else:
            graph, for_images = config.graph_with_weights(checkpoint), None
            self.vocab_size = vocab_size = graph.find(ops.Embed)[0].table.rows
        # Under two-way attention a text is whole in one step, and no other text can use its KV.
        self._two_way = two_way = bool(pooling and pooling.two_way)
        least_step = (ctx_size or config.context) if two_way else 1
        limits = Limits(
            tokens=max(least_step, step_tokens(max_step_tokens, graph, candidates)),
            sequences=max_sequences,
            tentative=draft_loader.tentative,
        )
        name = str(checkpoint.path)
        self._longest_context = config.longest_context
        timeline = Timeline(trace)

        def load() -> Engine:
            context = ctx_size or min(config.context, USUAL_CONTEXT)
            scheduler = Scheduler(
                graph,
                candidates,
                options,
                limits,
                context=context,
                timeline=timeline,
                experts=experts,
                extended=for_images,
            )
            try:
                speculator = draft_loader.load(scheduler, options, vocab_size, prefix_cache_tokens)
            except BaseException:
                scheduler.close()
                raise
            return Engine(
                scheduler,
                model=name,
                speculator=speculator,
                trained_context=min(config.context, scheduler.limits.tokens) if two_way else config.context,
                kv_cache_bytes=kv_cache_bytes,
                prefix_cache_tokens=0 if two_way else prefix_cache_tokens,
                inputs=filter(None, [*inputs, pooling.token_types if pooling else vision.load(scheduler, options)]),
            )

        self._worker = Worker(load)
        self._finalizer = weakref.finalize(self, self._worker.stop)
        try:
            self.tokenizer = tokenizer()
            self._processor = InputProcessor(
                tokenizer=self.tokenizer,
                chats=ChatPreprocessor(self.tokenizer, vocab_size, checkpoint.system_prompt),
                vision=vision,
                vocab_size=vocab_size,
                sampling_defaults=self.sampling_defaults,
                adapters=self.adapters,
                speculates=bool(self.draft_strategy),
                longest_draft=draft_loader.tentative,
            )
            if pooling:
                self._pooler = embeddings.Pooler(pooling, self.tokenizer, self._worker, vocab_size)
            self._worker.loaded.result()
            scheduler = self._worker.post(lambda engine: engine.scheduler).result()
            self.device = scheduler.name
            self._processor.candidates = scheduler.candidates
            self.max_sequences = scheduler.limits.sequences
            if two_way:
                self._longest_context = min(scheduler.limits.tokens, config.longest_context or scheduler.limits.tokens)
                self._check_context(ctx_size or 1)
                if self._longest_context < least_step:
                    log.warning("%s takes texts of only %d tokens with this model", self.device, self._longest_context)
            self._reset(ctx_size)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                log.warning("stopping as soon as the device has finished loading; Ctrl-C again does not wait")
            elif futures.wait([self._worker.loaded], timeout=1).not_done:
                log.warning("%s; stopping as soon as the device has finished loading", error)
            self.close()
            timeline.close()
            raise

    @property
    def ctx_size(self) -> int:
        """The most tokens that a prompt and its answer may have together, or a text to embed."""
        return self._processor.ctx_size

    @property
    def sees_images(self) -> bool:
        """Whether a conversation may hold images."""
        return self._processor.vision.sees

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """Continue a text (with BOS added if the model wants one) or token ids (taken as they are)."""
        return self.generate_batch([prompt], **options)[0]

    def chat(self, messages: Conversation, **options: Unpack[GenerationOptions]) -> Result:
        """Answer a conversation, through the model's chat template."""
        return self._results([self._prepare(messages, options, chat=True)])[0]

    def generate_batch(
        self, prompts: Iterable[Prompt | Conversation], **options: Unpack[GenerationOptions]
    ) -> list[Result]:
        """Run the prompts together. If one is refused, none is run."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise PromptError(f"the prompts are {prompts!r:.60}", remedy="give a list of prompts")
        return self._results([self._prepare(prompt, options) for prompt in prompts])

    def stream(
        self, prompt: Prompt | Conversation, **options: Unpack[GenerationOptions]
    ) -> Generator[Chunk, None, None]:
        """Yield the answer as it is made. Closing the iterator cancels the rest."""
        generation = self._prepare(prompt, options)  # here, so that bad input fails before iteration begins

        def chunks() -> Generator[Chunk, None, None]:
            with self._running([generation]):
                yield from generation.request

        return chunks()

    def submit(self, prompt: Prompt | Conversation, **options: Unpack[GenerationOptions]) -> Request:
        """Start an answer, and return at once a `Request` with which to follow or cancel it."""
        generation = self._prepare(prompt, options)
        self._worker.post(lambda engine: engine.add(generation))
        return generation.request

    def embed(
        self,
        texts: Iterable[Prompt],
        *,
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        prompt_name: str | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> NDArray[np.float32]:
        """Return each text's vector, as float32 [texts, width]. If one text is refused, none is run.

        A vector is cut to its first `dimensions` values, and then scaled to length 1 if `normalize`. `prompt_name`
        picks one of the model's prompts. `progress` is called for each finished text in turn, with its token count.
        """
        self._require("embed")
        return self._pooler.embed(
            texts,
            self.ctx_size,
            normalize=normalize,
            dimensions=dimensions,
            truncate=truncate,
            prompt_name=prompt_name,
            progress=progress,
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> NDArray[np.float32]:
        """Return the model's logit for each document, in the given order. A higher one answers the query better."""
        self._require("rerank")
        return self._pooler.rerank(query, documents, self.ctx_size, truncate=truncate, progress=progress)

    def apply_chat_template(self, messages: Conversation, **options: Unpack[GenerationOptions]) -> str:
        """Return the prompt that `chat` would run. Unlike `Tokenizer`'s, it describes tools if the template cannot."""
        self._require("generate")
        return self._processor.chat_prompt(messages, options)

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special=add_special)

    def logits(
        self, token_ids: Sequence[int], *, last: int | None = None, lora: LoRAChoice | None = None
    ) -> NDArray[np.float32]:
        """Return the logits after each token, as float32 [tokens, vocabulary], or only the `last` rows."""
        self._require("generate")
        scoring = self._processor.scoring(token_ids, last, lora)
        with self._running([scoring]):
            return scoring.rows.result()

    def reset(self, *, ctx_size: int | None = None, pool: str | None = None) -> None:
        """Drop all KV, and change the context size or the pool's strategy if given. Requests under way go on."""
        ctx_size = _size("ctx_size", ctx_size) or self.ctx_size
        self._check_context(ctx_size)
        self._reset(ctx_size, pool)

    def warm_up(self) -> None:
        """Wait until the model runs at full speed. A device may still be arranging its weights after the load."""
        self._worker.post(lambda engine: engine.scheduler.warm_up()).result()

    def stats(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Return the counters of the graph cache, the pool, KV blocks, requests and steps, ready for JSON.

        They are read between steps. If the current step outlasts `timeout` seconds, this raises `TimeoutError`.
        """
        try:
            return self._worker.post(Engine.stats).result(timeout)
        except futures.TimeoutError:  # the built-in one only from Python 3.11
            raise TimeoutError(f"the step is not finished after {timeout} s; ask again") from None

    def live_stats(self) -> dict[str, Any]:
        """Return `stats` without waiting for a long step.

        During one, `requests` and `kv` are current. The other groups are as they were last read, if they ever were.
        """
        return self._worker.live_stats()

    def busy_seconds(self) -> float:
        """Return at once how long the current step has run. Raises `ClosedError` if the engine has stopped."""
        return self._worker.busy_seconds()

    def close(self) -> None:
        """Give back all memory and threads. Unfinished requests get a `ClosedError`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require(self, task: Task) -> None:
        if task != self.task:
            (kind, _, use), (wanted, action, _) = _TASKS[self.task], _TASKS[task]
            raise PromptError(f"this is {kind}, which cannot {action}", remedy=f"use {use}, or load {wanted}")

    def _check_context(self, ctx_size: int) -> None:
        if ctx_size <= (longest := self._longest_context or ctx_size):
            return
        if self._two_way:
            cause = f"ctx_size is {ctx_size}, and the model on {self.device} takes whole texts of up to {longest}"
            raise OptionError(cause, remedy="lower ctx_size")
        raise OptionError(
            f"ctx_size is {ctx_size}, and beyond {longest} tokens this model has other RoPE tables",
            remedy="load it again with that ctx_size",
        )

    def _reset(self, ctx_size: int | None, pool: str | None = None) -> None:
        self._processor.ctx_size = self._worker.post(lambda engine: engine.reset(ctx_size, pool)).result()

    def _prepare(self, prompt: Any, given: Mapping[str, Any], *, chat: bool = False) -> Generation:
        self._require("generate")
        return self._processor.generation(prompt, given, self._cancel, chat=chat)

    def _results(self, generations: list[Generation]) -> list[Result]:
        with self._running(generations):
            return [generation.request.result() for generation in generations]

    @contextlib.contextmanager
    def _running(self, sequences: Sequence[EngineSequence]) -> Generator[None, None, None]:
        """Run the sequences during the block, and cancel what is left of them however it ends, Ctrl-C included."""
        try:
            self._worker.post(lambda engine: engine.add(*sequences))
            yield
        finally:
            for sequence in sequences:
                self._cancel(sequence)

    def _cancel(self, sequence: EngineSequence) -> None:
        if not sequence.finished:
            with contextlib.suppress(ClosedError):
                self._worker.post(lambda engine: engine.cancel(sequence))


def _size(name: str, value: int | None) -> int | None:
    return None if value is None else checks.integer(name, value, least=1)
