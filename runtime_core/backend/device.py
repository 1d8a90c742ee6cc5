"""A device as a plugin lists it, and the options that it is opened with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar, get_type_hints

from runtime_core.errors import OptionError
from runtime_core.options import checks

T = TypeVar("T")


class DeviceKind(Enum):
    """What memory a device uses. The device `auto` prefers the kinds in this order."""

    DISCRETE = "discrete"  # a GPU or another accelerator with memory of its own
    INTEGRATED = "integrated"  # a GPU or another accelerator that shares the host's memory
    CPU = "cpu"


@dataclass(frozen=True, kw_only=True)
class Device:
    """One device that a plugin offers, as `list_devices` returns it."""

    id: str  # within its plugin: "0" makes "cuda:0"
    name: str
    kind: DeviceKind
    total_bytes: int
    free_bytes: int
    largest_allocation: int | None = None
    priority: int = 0  # within a kind, `auto` takes the highest, and warns of slowness below 0
    automatic: bool = True  # False if it is to be used only when named

    def __post_init__(self) -> None:
        """Check the types here, so that a mistake fails this plugin alone, and not the ranking of all devices."""
        for name, kind in get_type_hints(Device).items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"Device.{name} is {getattr(self, name)!r:.60}, which is of a wrong type")


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """What the user chose for a device: its threads, and the backend options that its plugin may read."""

    threads: int  # for every thread pool that the backend uses
    given: Mapping[str, object] = field(default_factory=dict)  # `backend_options`, which beat RUNTIME_CORE_<NAME>
    offered: set[str] = field(default_factory=set)  # the core refuses a given option that no backend asked for
    model_bytes: int = 0  # of the whole model's weights, for a backend that copies small models and maps large ones
    kv_type: str | None = None  # as given to `LLM`. `choose("kv_type", ...)` returns it, if it is among the choices
    task: str = "generate"  # as `LLM.task`, for a backend whose default precision depends on it

    def choose(self, name: str, choices: Sequence[T], default: T | None = None) -> T:
        """The user's value for an option, else the default, else the first choice. Call it in `open_device`."""
        if name == "kv_type" and (wanted := [choice for choice in choices if choice == self.kv_type]):
            return wanted[0]  # otherwise the core refuses the device, should it have to hold KV
        source, value = self._look_up(name, choices[0] if default is None else default)
        for choice in choices:
            if str(value).lower() == str(choice).lower():  # the command line gives only text
                return choice
        raise OptionError(f"{source} is {value!r:.60}", remedy=f"choose from: {', '.join(map(str, choices))}")

    def integer(self, name: str, default: int, *, least: int) -> int:
        source, value = self._look_up(name, default)
        return checks.integer(source, checks.from_text(value), least=least)

    def is_set(self, name: str) -> bool:
        """Whether the user gave the option, in `backend_options` or in the environment."""
        return self._look_up(name, self.kv_type if name == "kv_type" else None)[1] is not None

    def _look_up(self, name: str, default: object) -> tuple[str, object]:
        self.offered.add(name)
        variable = f"RUNTIME_CORE_{name.upper()}"
        if name not in self.given and os.environ.get(variable):
            return variable, os.environ[variable]
        return f"backend option {name}", self.given.get(name, default)
