"""Turns the user's `draft` options into a `Speculator`, checking the draft against the target before either loads."""

from collections.abc import Callable

from runtime_core.backend import DeviceOptions
from runtime_core.drafts.drafters import DFlashDrafter, Drafter, Eagle3Drafter, ModelDrafter, NgramDrafter
from runtime_core.drafts.estimates import expected_verify_cost
from runtime_core.drafts.heads import HEADS, MTP, DFlash, HeadGraph, Target, head_config
from runtime_core.drafts.source import mention_unused_head, open_draft
from runtime_core.drafts.speculator import Speculator
from runtime_core.errors import ModelError, OptionError
from runtime_core.formats import Checkpoint, ModelSource, PluginCheckpoint
from runtime_core.graph import LOGITS, Graph, ops
from runtime_core.models import DecoderConfig, Model
from runtime_core.options import checks
from runtime_core.scheduler import USUAL_CONTEXT, Scheduler, candidates_by_layer
from runtime_core.scheduler.choice import Candidates
from runtime_core.text import Tokenizer

STRATEGIES = ("model", "ngram", *HEADS, "mtp")
_MOST_TENTATIVE = 16  # draft tokens whose inputs a slot of recurrent state has room for


class DraftLoader:
    """Loads a draft in three stages, each beside the same stage of the target, so that errors come before downloads.

    1. The constructor checks the options, and reads only the draft's headers and vocabulary.
    2. `build` makes the draft's graph, which may download its weights.
    3. `load` puts that graph on its devices.

    With no draft, or with "ngram", there is no file and no graph.
    """

    def __init__(
        self,
        source: ModelSource | None,
        *,
        strategy: str | None,
        device: str | None,
        quantize: str | None,
        target: Checkpoint,
        tokenizer: Callable[[], Tokenizer],
    ) -> None:
        checks.known("draft_strategy", filter(None, [strategy]), STRATEGIES)
        self.strategy: str | None = None
        self.tentative = 0  # for `Limits`; with recurrent layers, it is also the longest draft
        self._device = device
        self._head: HeadGraph | None = None
        if source is None:
            _check_no_draft_options(strategy, device)
        elif "ngram" in (source, strategy):
            _check_ngram_options(source, strategy, device)
            self.strategy = "ngram"
        else:
            self._checkpoint, self.strategy = open_draft(source, strategy, target)
            self._read_settings(quantize)
            if self._checkpoint is not target:
                self._check_vocabulary(source, tokenizer())
            if device is not None:
                candidates_by_layer(device, self._layers)  # raises if there is no such device

    def build(self, target: Model, checkpoint: Checkpoint) -> Graph:
        """Build both graphs. Returns the target's, with outputs for the states that a head reads."""
        graph = target.graph_with_weights(checkpoint, final_states=self.strategy == "mtp")
        self._verify_cost = expected_verify_cost(graph)
        recurrent = graph.find(ops.Recurrent)
        if self.strategy is None:
            mention_unused_head(checkpoint)
        elif self.strategy == "model":
            self._graph = self._model.graph_with_weights(self._checkpoint)
            recurrent += self._graph.find(ops.Recurrent)
        elif self.strategy == "mtp":
            self._head = MTP(self._checkpoint.with_weights(), graph, target.quantize)
        elif self.strategy in HEADS:
            head_class = HEADS[self.strategy]
            head_target = Target.of(checkpoint, graph)
            head_class(self._checkpoint, head_target)  # raises if the head does not fit, before anything is downloaded
            self._head = head_class(self._checkpoint.with_weights(), head_target, target.quantize)
        self.tentative = _MOST_TENTATIVE if self.strategy and recurrent else 0
        if self._head is None:
            return graph
        self._graph = self._head.graph
        return Graph({**graph.outputs, **self._head.states}, cuts=graph.cuts)

    def load(
        self, target: Scheduler, options: DeviceOptions, vocab_size: int, prefix_cache_tokens: int | None
    ) -> Speculator | None:
        """Load the draft beside the target, which is loaded already. Returns None if there is no draft."""
        if self.strategy is None:
            return None
        if self.strategy == "ngram":
            return Speculator(NgramDrafter(), self._verify_cost)
        scheduler = self._load_graph(target, options)
        return Speculator(self._drafter(scheduler, vocab_size, prefix_cache_tokens), self._verify_cost)

    def _read_settings(self, quantize: str | None) -> None:
        """Raise if the draft's settings are not supported, and note how many layers it has to place."""
        if self.strategy == "model":
            is_export = isinstance(self._checkpoint, PluginCheckpoint)
            self._model = Model(self._checkpoint, quantize=None if is_export else quantize)
            self._layers = self._model.layers
        else:
            (DecoderConfig.read if self.strategy == "mtp" else head_config)(self._checkpoint)
            self._layers = 1  # a head is never split over devices

    def _check_vocabulary(self, source: ModelSource, target: Tokenizer) -> None:
        """Raise if the draft's vocabulary is not the target's. A head has one to compare only in a GGUF file."""
        has_vocabulary = self.strategy == "model" or "tokenizer.ggml.tokens" in self._checkpoint.settings.values
        if has_vocabulary and (difference := target.difference_from(Tokenizer(self._checkpoint))):
            raise ModelError(
                f"{source} has another vocabulary: {difference}", remedy="use a draft of the target's own family"
            )

    def _load_graph(self, target: Scheduler, options: DeviceOptions) -> Scheduler:
        """Load the draft's graph. On one of the target's devices, it shares the threads, pool and graph cache."""
        candidates = self._candidate_devices(target)
        context = USUAL_CONTEXT if self._head else min(self._model.context, USUAL_CONTEXT)
        experts = self._expert_devices(target)
        scheduler = Scheduler(
            self._graph, candidates, options, target.limits, context=context, lent=target.devices, experts=experts
        )
        target.attach_draft(scheduler, shares_blocks=self._head is not None)
        return scheduler

    def _candidate_devices(self, target: Scheduler) -> Candidates:
        """The user's `draft_device`, or else the device of the target's last layer if that can run the draft."""
        last_device = target.runners[-1].device.placement
        device = self._device
        for node in self._graph.find(ops.Opaque):  # an exported model, which only its own backend runs
            if not device and node.backend != last_device.plugin.name:
                device = node.backend
        if device is None:
            return [(self._layers, [last_device])]
        return candidates_by_layer(device, self._layers)

    def _expert_devices(self, target: Scheduler) -> Candidates:
        """Without a `draft_device`, a draft's experts join any that the target has on a CPU."""
        holders = (runner.device.placement for runner in target.runners if runner.graph.find(ops.BaseExperts))
        cpu = next((placement for placement in holders if placement.is_cpu), None)
        return [(self._layers, [cpu])] if cpu and self._device is None else []

    def _drafter(self, scheduler: Scheduler, vocab_size: int, prefix_cache_tokens: int | None) -> Drafter:
        if isinstance(self._head, DFlash):
            return DFlashDrafter(scheduler, self._head)
        if self._head:
            return Eagle3Drafter(scheduler, self._head)
        return ModelDrafter(
            scheduler,
            vocab_size=min(vocab_size, self._graph.outputs[LOGITS].width),
            trained_context=self._model.context,
            prefix_cache_tokens=prefix_cache_tokens,
        )


def _check_no_draft_options(strategy: str | None, device: str | None) -> None:
    if strategy is not None or device is not None:
        raise OptionError("draft_device and draft_strategy need a draft", remedy="give one with draft (--draft)")


def _check_ngram_options(source: ModelSource, strategy: str | None, device: str | None) -> None:
    if source != "ngram" or strategy not in (None, "ngram") or device is not None:
        raise OptionError("ngram is a draft of its own, and runs on no device", remedy="give --draft ngram alone")
