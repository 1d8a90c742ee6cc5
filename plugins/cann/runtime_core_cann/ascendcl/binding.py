"""The interface through which the plugin calls CANN's runtime, and its implementation with ctypes."""

import contextlib
from collections.abc import Iterable
from ctypes import byref
from typing import Any

from runtime_core_cann.ascendcl.prototypes import CAPTURE, RUNTIME, VIRTUAL_MEMORY, Out
from runtime_core_cann.ascendcl.status import AlreadyInitialised, NotSupported, failure
from runtime_core_cann.ascendcl.toolkit import Toolkit

_PARAMETERS = RUNTIME | VIRTUAL_MEMORY | CAPTURE


class Binding:
    """Calls runtime functions by their C names. Callers pass only the inputs, and get output parameters back.

    Addresses and handles are plain integers.
    """

    name = "ctypes"

    def __init__(self, toolkit: Toolkit) -> None:
        self.functions = toolkit.functions
        # aclFinalize is never called, since it would end ACL for every other user in the process.
        with contextlib.suppress(AlreadyInitialised):
            self.call("aclInit", None)

    def require(self, functions: Iterable[str]) -> None:
        """Raise `NotSupported` unless the toolkit has all of these functions. Older toolkits lack some."""
        for function in functions:
            if function not in self.functions:
                raise NotSupported(f"this CANN toolkit lacks {function}", remedy="upgrade it")

    def has_operator(self, name: str) -> bool:
        return {f"aclnn{name}", f"aclnn{name}GetWorkspaceSize"} <= self.functions.keys()

    def call(self, function: str, *inputs: Any) -> Any:
        """Call a function and raise if it fails. Returns its output if it has exactly one, and otherwise a list."""
        *outputs, status = self.attempt(function, *inputs)
        self.check(function, status)
        return outputs[0] if len(outputs) == 1 else outputs

    def attempt(self, function: str, *inputs: Any) -> tuple[Any, ...]:
        """Call a function without checking its status, and return its outputs followed by that status."""
        given = iter(inputs)
        arguments = []
        outputs = []
        for parameter in _PARAMETERS[function]:
            if isinstance(parameter, Out):
                outputs.append(parameter.type())
                arguments.append(byref(outputs[-1]))
            else:
                arguments.append(next(given))
        status = self.functions[function](*arguments)
        return *(output.value for output in outputs), status

    def text(self, function: str) -> str | None:
        """Call a function that returns a string. NULL becomes None."""
        text = self.functions[function]()
        return None if text is None else str(text, errors="replace")

    def check(self, function: str, status: int) -> None:
        if status:
            raise failure(function, status, self.text("aclGetRecentErrMsg"))
