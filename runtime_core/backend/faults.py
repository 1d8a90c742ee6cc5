"""Describes an exception that a plugin let out, so that its author can find the line."""

import logging
import traceback
from pathlib import Path

log = logging.getLogger(__name__)

_CALLERS = {"runtime_core", "pluggy", "contextlib", "importlib", "_frozen_importlib", "_frozen_importlib_external"}


def describe_fault(error: BaseException) -> str:
    """Return the exception's type, its message and the plugin's last line in it. Log the whole traceback as DEBUG."""
    log.debug("a plugin raised an exception", exc_info=error)
    frames = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    # The first package that the core called is the plugin. Deeper frames may be those of its libraries.
    plugin = next((package for package, _, _ in frames if package not in _CALLERS), None)
    places = [
        f", in {code.co_name} at {Path(code.co_filename).name}:{line}"
        for package, code, line in frames
        if package == plugin
    ]
    return f"{type(error).__name__}: {error!s:.400}{places[-1] if places else ''}"
