"""What gives a graph its inputs beside the tokens. `vision`, `embeddings` and `lora` implement it."""

from typing import Any, Protocol

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.graph import Step
from runtime_core.graph.quants import Floats


class StepInputs(Protocol):
    def inputs(self, batch: Batch, step: Step) -> dict[str, Floats]:
        """The rows of its `Input` nodes for this step, which has not run yet."""

    def stats(self) -> dict[str, Any]:
        """The counters of images, if its inputs are images."""

    def close(self) -> None: ...
