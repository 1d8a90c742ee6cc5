"""All that `LLM` needs for adapters, in the order in which it loads a model and then prepares its requests."""

from collections.abc import Mapping
from types import MappingProxyType

from runtime_core.errors import OptionError
from runtime_core.formats import Checkpoint, ModelSource
from runtime_core.formats.adapter_files import open_adapter
from runtime_core.graph import Graph
from runtime_core.lora.decoder import AdapterInputs, with_adapters
from runtime_core.lora.matching import Matcher
from runtime_core.models import Model
from runtime_core.options import checks

AdapterSource = ModelSource | tuple[ModelSource, float]  # the second has a scale

_MOST_ADAPTERS = 256


class Adapters:
    """A model's adapters. Constructing it opens their files, and refuses any that does not fit the model."""

    def __init__(self, sources: Mapping[str, AdapterSource], checkpoint: Checkpoint, model: Model) -> None:
        if len(sources) > _MOST_ADAPTERS:
            raise OptionError(f"lora has {len(sources)} adapters", remedy=f"load at most {_MOST_ADAPTERS}")
        if model.config is None:
            raise OptionError(f"{checkpoint.path} runs as it was exported", remedy="merge the adapter before exporting")
        scales = {}
        self._files = []
        for name, given in sources.items():
            source, scale = given if isinstance(given, tuple | list) and len(given) == 2 else (given, 1)
            scales[checks.adapter_name("a name in lora", name)] = checks.adapter_scale(f"the scale of {name}", scale)
            self._files.append(open_adapter(source))
        self.scales = MappingProxyType(scales)
        self._config = model.config
        if not checkpoint.is_downloaded:
            self.add_to(checkpoint, model.graph(checkpoint))  # for its refusals

    def add_to(self, checkpoint: Checkpoint, graph: Graph) -> tuple[Graph, AdapterInputs]:
        """Return the model's graph with the adapters, and what gives that its inputs."""
        updates = [Matcher(files, checkpoint, self._config).updates(graph) for files in self._files]
        return with_adapters(graph, updates), AdapterInputs(graph, updates)
