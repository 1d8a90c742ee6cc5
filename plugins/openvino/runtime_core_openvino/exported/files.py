"""An export's two files, and the graph that its XML describes."""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from runtime_core.errors import ModelError
from runtime_core.graph import Weight, WeightType

REMEDY = "export it again with `optimum-cli export openvino --task text-generation-with-past`"
_BYTES = WeightType("IR", 1, 1)


@dataclass(frozen=True, eq=False)
class Layer:
    """One operation of the XML, which IR calls a layer. Its name begins with the PyTorch module that it came from."""

    element: ElementTree.Element
    inputs: list["Layer"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.element.attrib["name"]

    @property
    def type(self) -> str:
        return self.element.attrib["type"]

    @property
    def data(self) -> dict[str, str]:
        return self.element.findall("data")[0].attrib

    @property
    def is_float(self) -> bool:
        return self.element.findall("output/port")[0].attrib["precision"].startswith(("F", "BF"))

    def shape(self, side: str = "output") -> tuple[int, ...]:
        """The shape of the first port on that side, `output` or `input`, with -1 for a size that varies."""
        return tuple(int(size.text or "") for size in self.element.findall(f"{side}/port")[0].findall("dim"))


class Document:
    """An export's parsed XML: its layers, each linked to its inputs."""

    def __init__(self, text: bytes) -> None:
        self._root = ElementTree.fromstring(text)
        by_id = {element.attrib["id"]: Layer(element) for element in self._root.findall("layers/layer")}
        for edge in sorted(self._root.findall("edges/edge"), key=lambda edge: int(edge.attrib["to-port"])):
            by_id[edge.attrib["to-layer"]].inputs.append(by_id[edge.attrib["from-layer"]])
        self.layers = list(by_id.values())

    def find(self, *types: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.type in types]

    def stated(self, key: str) -> str | None:
        """The value at `key` in the model's metadata, `rt_info`, or None if there is none."""
        element = self._root.find(f"rt_info/{key}")
        return None if element is None else element.attrib["value"]


class Export:
    """An export's memory-mapped files: `description` is the .xml, and `content` is the .bin with the weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = _mapped(path)
        self.content = _mapped(path.with_suffix(".bin"))

    @contextlib.contextmanager
    def parsed(self) -> Iterator[Document]:
        """Parse the XML. A fault in it, even one that the `with` block finds, is raised as a `ModelError`.

        The document is not cached, because it takes ten times its file's size in memory.
        """
        try:
            yield Document(self.description.storage[:])
        except (ElementTree.ParseError, LookupError, RecursionError, ValueError) as error:
            raise ModelError(
                f"{self.path} is damaged ({type(error).__name__}: {error!s:.100})", remedy=REMEDY
            ) from error


def _mapped(path: Path) -> Weight:
    if not path.is_file() or not path.stat().st_size:
        raise ModelError(f"{path} is missing or empty", remedy="download or export the whole model again")
    with path.open("rb") as file:
        storage = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Weight(name=path.name, type=_BYTES, shape=(len(storage),), storage=storage)
