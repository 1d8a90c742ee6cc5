"""Keeps the first release's module paths importable after their code has moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and the modules that now hold its names.
_MOVED = {
    "checks": ["options.checks"],
    "log": ["tracing"],
    "timeline": ["tracing.timeline"],
    "engine.drafts": ["drafts.drafters", "drafts.speculator"],
    "models.heads": ["drafts.heads"],
}


class _MovedModules(MetaPathFinder, Loader):
    """Python asks this finder last, so it costs nothing for a module that exists."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and old in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for new in _MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"{__package__}.{new}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})


sys.meta_path.append(_MovedModules())
