"""How a generation option is declared: as a dataclass field that carries its check and its help."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

Check = Callable[..., Any]


class Declaration(NamedTuple):
    """One option, as the command line and the server read it."""

    type: Any
    default: Any
    check: Check
    help: str | None
    needs_vocab_size: bool

    @property
    def plain_type(self) -> Any:
        """`bool`, `int` or `float` if the option is a single such value, and otherwise None."""
        return next((kind for kind in (bool, int, float) if self.type in (kind, kind | None)), None)

    def checked(self, name: str, value: object, vocab_size: int) -> Any:
        """Return the value as the engine uses it, or raise an `OptionError` that calls it `name`."""
        if self.needs_vocab_size:
            return self.check(name, value, vocab_size)
        return self.check(name, value)


def option(default: Any, check: Check, help: str | None = None, *, needs_vocab_size: bool = False) -> Any:
    """Declare a field as an option. It gets a flag on the command line only if it has `help`.

    `check(name, value)` returns the value as the engine uses it, or raises `OptionError`. With `needs_vocab_size`,
    the size of the model's vocabulary is its third argument.
    """
    metadata = {"default": default, "check": check, "help": help, "needs_vocab_size": needs_vocab_size}
    if isinstance(default, dict):  # a dataclass refuses a mutable default
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def declarations(options_class: Any) -> dict[str, Declaration]:
    """Return the options of a dataclass by name, in the order of its fields."""
    return {field.name: Declaration(field.type, **field.metadata) for field in dataclasses.fields(options_class)}
