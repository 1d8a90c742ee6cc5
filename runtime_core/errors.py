"""Every expected failure. Its message is one line: the cause, a semicolon, and the remedy."""


class Error(Exception):
    """The base of every expected failure. `cause` says what went wrong, and `remedy` what the user can do about it."""

    cause = remedy = ""

    def __init__(self, *args: object, remedy: str = "") -> None:
        super().__init__(*args)
        # A subclass from before these fields may have attributes of the same names.
        vars(self).setdefault("cause", _one_line(super().__str__()))
        vars(self).setdefault("remedy", _one_line(remedy))
        if remedy:
            self.args = (f"{self.cause}; {self.remedy}",)

    def __str__(self) -> str:
        return _one_line(super().__str__())


class ModelError(Error):
    """A model is missing or damaged."""


class UnsupportedError(ModelError):
    """A model is sound, but needs something that is not implemented."""


class OptionError(Error):
    """An option is unknown or has an illegal value."""


class PromptError(Error):
    """A prompt or a conversation cannot be run."""


class PromptTooLong(PromptError):
    """A prompt has more tokens than the context holds."""


class DeviceError(Error):
    """A device failed, or there is no such device."""


class Unavailable(DeviceError):
    """A plugin has no usable device. The message says what is missing and how to get it."""


class OutOfMemory(DeviceError):
    """A device cannot provide the memory asked for."""


class Overloaded(Error):
    """There is too much other work. The same request may succeed shortly."""


class ClosedError(Error):
    """The model was closed, or belongs to the parent of this process."""


def cause_of(error: Error) -> str:
    """The cause of an error that a plugin may have raised. The first release's wrote the remedy into the message."""
    return error.cause if error.remedy else str(error).rpartition(";")[0] or str(error)


def format_bytes(nbytes: float) -> str:
    """Format a size for a message, such as "1.5 GiB"."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} bytes" if unit == "bytes" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def _one_line(text: str) -> str:
    # Messages quote files and libraries, which may bring line breaks or terminal escapes.
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
