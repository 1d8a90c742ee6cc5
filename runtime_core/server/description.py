"""What a served model's files say about it, for the routes that must not load it."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import runtime_core
from runtime_core.server.fit import options_by_report
from runtime_core.server.service import Service


class Description:
    """`report` is that of `inspect`. It is empty for a damaged model, since a request for that gives the cause."""

    def __init__(self, source: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> None:
        self._source = source
        try:
            self.report = runtime_core.inspect(source) if source else {}
        except runtime_core.Error:
            self.report = {}
        self._options = options_by_report(self.report, options)
        self.modified = self._last_change()

    @property
    def is_current(self) -> bool:
        return bool(self.report) and self.modified == self._last_change()

    @property
    def ctx_size(self) -> int | None:
        """The context that loading asks for."""
        return self._options.get("ctx_size") or self.report.get("context")

    @property
    def sees_images(self) -> bool:
        mmproj = self._options.get("mmproj")
        return bool(self.report.get("sees_images") if mmproj is None else mmproj)

    @cached_property
    def chat_template(self) -> str:
        if not self._source or "task" in self.report:
            return ""
        try:
            tokenizer = runtime_core.Tokenizer(self._source, chat_template=self._options.get("chat_template"))
        except runtime_core.Error:
            return ""
        return tokenizer.chat_template()

    def _last_change(self) -> float:
        """The date of the model's file or folder, which for a hub id is in the cache. 0 if it has none yet."""
        try:
            return os.path.getmtime(self.report.get("path", ""))
        except OSError:
            return 0.0


_known: WeakKeyDictionary[Service, Description] = WeakKeyDictionary()


def describe(service: Service, options: Mapping[str, Any]) -> Description:
    """Describe a model that is loaded with these keywords of `LLM`. Its files are read again only if they change."""
    description = _known.get(service)
    if not (description and description.is_current):
        description = _known[service] = Description(service.source, options)
    return description
