"""What the engine asks of a model whose prompts may hold spans. `vision` and `embeddings` implement it."""

from typing import Any, Protocol

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.graph import Step
from runtime_core.graph.quants import Floats


class SpanInputs(Protocol):
    def inputs(self, batch: Batch, step: Step) -> dict[str, Floats]:
        """The rows of the graph's `Input` nodes for this step, which has not run yet."""

    def stats(self) -> dict[str, Any]:
        """The counters of images, if the spans are images."""

    def close(self) -> None: ...
