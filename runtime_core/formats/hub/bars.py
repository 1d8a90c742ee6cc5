"""Progress bars for the hub's client. HF_HUB_DISABLE_PROGRESS_BARS turns them off, as it does the client's own."""

import sys
from typing import Any

from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]


class FileBar(tqdm):
    """Shows in a log too, though seldom, since a long download would otherwise look like a hang."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        seconds = 0.1 if sys.stderr and sys.stderr.isatty() else 10
        settings |= {"disable": not sys.stderr, "mininterval": seconds, "unit_divisor": 1024}
        super().__init__(*arguments, **settings)  # type: ignore[no-untyped-call]


class NoBar(tqdm):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]
