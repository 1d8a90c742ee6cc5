"""Finds the models that Ollama, LM Studio and llama.cpp have downloaded. Their folders are only ever read."""

from collections.abc import Sequence

from runtime_core.errors import ModelError
from runtime_core.formats.other_tools import llama_cpp, lm_studio, ollama
from runtime_core.formats.other_tools.tool_model import ToolModel
from runtime_core.formats.stored_model import tell_once

_TOOLS = {"ollama": ollama, "lmstudio": lm_studio, "llama.cpp": llama_cpp}


def all_models() -> list[ToolModel]:
    """If a tool has the same name in two of its folders, the first counts."""
    models: dict[str, ToolModel] = {}
    for tool in _TOOLS.values():
        for model in tool.models():
            models.setdefault(model.name, model)
    return list(models.values())


def find_model(name: str) -> ToolModel | None:
    """Return the model with this name, or None. Raises if the name may mean several."""
    if "/" in name and name.partition(":")[0].lower() not in _TOOLS:  # a path
        return None
    models = all_models()
    found = _matching(name, models)
    if len(found) > 1:
        choices = ", ".join(sorted(shortest_name(model, models) for model in found))
        raise ModelError(f"{name} may mean {len(found)} models", remedy=f"name one: {choices}")
    return found[0] if found else None


def shortest_name(model: ToolModel, models: Sequence[ToolModel]) -> str:
    names = (model.short_name, f"{model.source}:{model.short_name}")
    return next((name for name in names if _matching(name, models) == [model]), model.name)


def copies_of(repository: str) -> list[ToolModel]:
    return [model for model in all_models() if model.repository.lower() == repository.lower()]


def mention_copies(repository: str) -> None:
    """A hub id always means the hub's model, but the user may prefer a copy that needs no download."""
    if copies := [model for model in copies_of(repository) if not model.problem]:
        models = all_models()
        names = ", ".join(f"{shortest_name(model, models)} ({model.tool})" for model in copies)
        tell_once(f"{repository} is taken for a hub id; to run a copy that is already here, give {names}")


def _matching(name: str, models: Sequence[ToolModel]) -> list[ToolModel]:
    """The models that have this very name, or else those that it is short for."""
    if exact := [model for model in models if model.name == name]:
        return exact
    source, _, rest = (name := name.lower()).partition(":")
    if source in _TOOLS and rest:
        name, models = rest, [model for model in models if model.source == source]
    exact = [model for model in models if name in map(str.lower, model.spellings)]
    return exact or [model for model in models if name in map(str.lower, model.abbreviations)]
