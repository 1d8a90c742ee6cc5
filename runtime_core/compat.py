"""Keeps programs and plugins that were written for the first release working. New code needs nothing from here."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.abc import Loader  # slow to import

# The first release's plugins set no `RAY_RESOURCE`, and their replicas reserved these.
FIRST_RAY_RESOURCES = {"cuda": "GPU", "cann": "NPU"}

# Each old module, and the modules that now hold its names.
_MOVED = {
    "checks": ["options.checks"],
    "log": ["tracing"],
    "timeline": ["tracing.timeline"],
    "engine.drafts": ["drafts.drafters", "drafts.speculator"],
    "engine.options": ["options.generation"],
    "models.heads": ["drafts.heads"],
}


class _MovedModules:
    """A finder and loader for the old modules. Python asks it last, so it costs nothing for a module that exists."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, cast("Loader", self)) if package == __package__ and old in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        for new in _MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"{__package__}.{new}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


sys.meta_path.append(_MovedModules())
