"""What the user's `draft` means, checked against the target before either is loaded."""

from functools import cache

from runtime_core.backend import DeviceOptions
from runtime_core.drafts.detection import strategy_of, strategy_of_export
from runtime_core.drafts.drafters import DFlashDrafter, Drafter, Eagle3Drafter, ModelDrafter, NgramDrafter
from runtime_core.drafts.heads import HEADS, DFlash, Head, Target, head_config
from runtime_core.drafts.speculator import Speculator
from runtime_core.errors import ModelError, OptionError, UnsupportedError
from runtime_core.formats import Checkpoint, ModelSource, PluginCheckpoint, open_checkpoint
from runtime_core.graph import LOGITS, Graph, ops
from runtime_core.models import Model
from runtime_core.options import checks
from runtime_core.scheduler import USUAL_CONTEXT, Scheduler, candidates_by_layer
from runtime_core.text import Tokenizer

STRATEGIES = ("model", "ngram", *HEADS, "mtp")


class DraftLoader:
    """Making one reads headers alone."""

    def __init__(
        self,
        source: ModelSource | None,
        *,
        strategy: str | None,
        device: str | None,
        quantize: str | None,
        target: Tokenizer,
    ) -> None:
        checks.known("draft_strategy", filter(None, [strategy]), STRATEGIES)
        self._device, self.strategy = device, None
        self._head: Head | None = None
        if source is None:
            if (device, strategy) != (None, None):
                raise OptionError(
                    "draft_device and draft_strategy need a draft", remedy="give one with draft (--draft)"
                )
            return
        if "ngram" in (source, strategy):
            if source != "ngram" or strategy not in (None, "ngram") or device is not None:
                raise OptionError(
                    "ngram is a draft of its own, and runs on no device", remedy="give --draft ngram alone"
                )
            self.strategy = "ngram"
            return
        opened = cache(lambda: open_checkpoint(source))  # once, and not for an export that is refused
        self.strategy = strategy or strategy_of_export(source) or strategy_of(opened())
        if self.strategy == "mtp":
            raise UnsupportedError(
                f"{source} has an MTP head, which is not supported", remedy="use another kind of draft"
            )
        self._checkpoint = checkpoint = opened()
        if self.strategy == "model":
            self._model = Model(checkpoint, quantize=None if isinstance(checkpoint, PluginCheckpoint) else quantize)
            self._layers = self._model.layers
        else:
            head_config(checkpoint)  # for its refusals
            self._layers = 1
        has_vocabulary = self.strategy == "model" or "tokenizer.ggml.tokens" in checkpoint.settings.values
        if has_vocabulary and (difference := target.difference_from(Tokenizer(checkpoint))):
            raise ModelError(
                f"{source} has another vocabulary: {difference}", remedy="use a draft of the target's own family"
            )
        if device is not None:
            candidates_by_layer(device, self._layers)

    def build(self, target: Model, checkpoint: Checkpoint, graph: Graph) -> Graph:
        """Makes its own graph, which may download weights. Returns the target's, with the outputs that it reads."""
        if self.strategy == "model":
            self._graph = self._model.graph_with_weights(self._checkpoint)
        elif self.strategy in HEADS:
            lent = Target.of(checkpoint, graph)
            HEADS[self.strategy](self._checkpoint, lent)  # for its refusals, which need no download
            self._head = HEADS[self.strategy](self._checkpoint.with_weights(), lent, target.quantize)
            self._graph = self._head.graph
            return Graph({**graph.outputs, **self._head.states}, cuts=graph.cuts)
        return graph

    def load(
        self, target: Scheduler, options: DeviceOptions, vocab_size: int, prefix_cache_tokens: int | None
    ) -> Speculator | None:
        drafter = self._load_drafter(target, options, vocab_size, prefix_cache_tokens)
        return Speculator(drafter) if drafter else None

    def _load_drafter(
        self, target: Scheduler, options: DeviceOptions, vocab_size: int, prefix_cache_tokens: int | None
    ) -> Drafter | None:
        """By default on the device of the target's last layer, whose threads, pool and graph cache it shares."""
        if self.strategy in (None, "ngram"):
            return NgramDrafter() if self.strategy else None
        beside, device = target.runners[-1].device.placement, self._device
        for node in self._graph.find(ops.Opaque):  # which only its own backend runs
            device = device or (None if node.backend == beside.plugin.name else node.backend)
        candidates = [(self._layers, [beside])] if device is None else candidates_by_layer(device, self._layers)
        context = USUAL_CONTEXT if self._head else min(self._model.context, USUAL_CONTEXT)
        own = Scheduler(self._graph, candidates, options, target.limits, context=context, lent=target.devices)
        target.attach_draft(own, shares_blocks=self._head is not None)
        if self._head:
            return DFlashDrafter(own, self._head) if isinstance(self._head, DFlash) else Eagle3Drafter(own, self._head)
        return ModelDrafter(
            own,
            vocab_size=min(vocab_size, self._graph.outputs[LOGITS].width),
            trained_context=self._model.context,
            prefix_cache_tokens=prefix_cache_tokens,
        )
