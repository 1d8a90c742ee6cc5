"""Loads one of several models with the options that they share, and words a failure for clients."""

import inspect
import logging
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime_core import LLM, Error, OptionError, OutOfMemory
from runtime_core.options import checks
from runtime_core.server.failures import Failure
from runtime_core.server.fit import options_for
from runtime_core.server.service import Service

log = logging.getLogger(__name__)

Sources = Mapping[str, str | os.PathLike[str]]  # a file, a folder or a hub id for each name


class Loader:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._is_loading = threading.Lock()
        self._is_closed = False

    def load(self, service: Service) -> str:
        """Give the service its model, and return the model's device. This blocks, so call it in a thread."""
        assert service.source is not None
        with self._is_loading:
            if self._is_closed:
                raise Failure(503, "the server has closed its models", remedy="try another")
            service.model = LLM(service.source, lora=service.lora, **options_for(service.source, self._options))
            return service.model.device

    def close(self) -> None:
        """Refuse further loads, and wait for the one that is under way."""
        self._is_closed = True
        with self._is_loading:
            pass


def check_models(sources: Sources, options: Mapping[str, Any]) -> None:
    """Refuse at once what would otherwise fail every load."""
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) and name for name in sources):
        raise OptionError(f"the models are {sources!r:.60}", remedy="give a dict from names to files or hub ids")
    for name, source in sources.items():
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise OptionError(f"the model {name} is {source!r:.60}", remedy="give a file, a folder or a hub id")
    checks.known("option", options, list(inspect.signature(LLM).parameters)[1:])
    if not isinstance(lora := options.get("lora") or {}, Mapping):
        raise OptionError(f"lora is {lora!r:.60}", remedy="use a dict from names to adapters")
    for name in sources.keys() & lora.keys():
        raise OptionError(f"a model and an adapter are both named {name}", remedy="rename one")
    for name, for_any_model in (("mmproj", (True,)), ("draft", ("ngram", "mtp")), ("trace", ())):
        if len(sources) > 1 and options.get(name) and options[name] not in for_any_model:
            raise OptionError(f"{name} is for one model, and there are {len(sources)}", remedy="serve that one alone")


def load_failure(service: Service, error: Exception) -> Failure:
    """Log the error in full. Clients get it with names in place of paths."""
    name = service.settings.name
    if not isinstance(error, Error):
        log.error("%s failed to load", name, exc_info=error)
        error = Error(type(error).__name__, remedy="see the server's log")
    else:
        log.error("%s failed to load: %s", name, error)
    cause, remedy = error.cause, error.remedy
    adapters = {key: x[0] if isinstance(x, tuple | list) else x for key, x in (service.lora or {}).items()}
    paths = {Path(os.path.expanduser(str(x))): key for key, x in {name: service.source, **adapters}.items()}
    for path in sorted(paths, reverse=True):  # an adapter may lie in its model's folder
        if len(path.parts) > 1:  # a bare name gives nothing away, and may be a word of the message
            cause, remedy = (text.replace(str(path), paths[path]) for text in (cause, remedy))
    status = 503 if isinstance(error, OutOfMemory) else 500
    cause, remedy = _without_folders(cause), _without_folders(remedy)
    return Failure(status, f"{name} failed to load: {cause}", remedy=remedy, code="model_load_failed")


def _without_folders(text: str) -> str:
    """Cut each absolute path down to its last name. A path may hold spaces, so the disk says which are folders."""
    starts = [found.start() for found in re.finditer(r"(?<![\w./\\:])(/|[A-Za-z]:\\)", text)]
    ends = [found.end() for found in re.finditer(r"[/\\]", text)]
    folders = {text[start:end] for start in starts for end in ends if end > start + 1}
    for folder in sorted(filter(os.path.isdir, folders), key=len, reverse=True):
        text = text.replace(folder, "")
    return text
