"""A device as a plugin lists it, and the options that it is opened with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from runtime_core.errors import OptionError

T = TypeVar("T")


class DeviceKind(Enum):
    """In the order that `auto` prefers."""

    DISCRETE = "discrete"  # a GPU or another accelerator with memory of its own
    INTEGRATED = "integrated"  # a GPU that shares the host's memory
    CPU = "cpu"


@dataclass(frozen=True, kw_only=True)
class Device:
    id: str  # within its plugin: "0" makes "cuda:0"
    name: str
    kind: DeviceKind
    total_bytes: int
    free_bytes: int
    largest_allocation: int | None = None
    priority: int = 0  # within a kind, `auto` takes the highest, and warns of slowness below 0
    automatic: bool = True  # False if it is to be used only when named


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    threads: int  # for every thread pool that the backend uses
    given: Mapping[str, object] = field(default_factory=dict)  # the user's `backend_options`
    offered: set[str] = field(default_factory=set)  # the core refuses a given option that no backend asked for

    def choose(self, name: str, choices: Sequence[T]) -> T:
        """The user's value for an option, or the first choice. Call it in `open_device`."""
        self.offered.add(name)
        value = self.given.get(name, choices[0])
        for choice in choices:
            if str(value).lower() == str(choice).lower():  # the command line gives only text
                return choice
        raise OptionError(f"backend option {name} is {value!r:.60}; choose from: {', '.join(map(str, choices))}")
