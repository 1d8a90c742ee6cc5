"""Finds and loads CANN's shared libraries, and sets the ctypes prototypes of their functions."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime_core.errors import Unavailable
from runtime_core_cann.ascendcl import prototypes
from runtime_core_cann.ascendcl.prototypes import Handle, Out

# The runtime and the operators each come as one of two sets of libraries, because newer toolkits split what older ones
# keep together. The two sets must not be mixed.
_RUNTIME = (["libacl_rt.so"], ["libascendcl.so"])
_OPERATORS = (
    ["libnnopbase.so", "libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"],
    ["libnnopbase.so", "libopapi.so"],
)
_GET_TOOLKIT = "install Huawei's CANN toolkit and source its set_env.sh"
_GET_OPERATORS = "install CANN's operator package (ops, or kernels) for this chip, and source set_env.sh"


class Toolkit:
    """CANN's loaded libraries. `functions` has each C function by name, apart from optional ones that are missing."""

    def __init__(self) -> None:
        self._libraries = [
            *_load_first(_RUNTIME, "the CANN toolkit is", _GET_TOOLKIT),
            *_load_first(_OPERATORS, "CANN's operators are", _GET_OPERATORS),
        ]
        self.functions: dict[str, Any] = {}
        for name, parameters in prototypes.RUNTIME.items():
            self._declare(name, parameters)
        for name, parameters in (prototypes.VIRTUAL_MEMORY | prototypes.CAPTURE).items():
            self._declare(name, parameters, optional=True)
        for name in prototypes.TEXTS:
            self._declare(name, (), ctypes.c_char_p)
        for name, parameters in prototypes.DESCRIPTORS.items():
            self._declare(f"aclCreate{name}", parameters, Handle)
            self._declare(f"aclDestroy{name}", (Handle,))
        for name in prototypes.EXECUTORS:
            self._declare(name, (Handle,))
        for name, parameters in prototypes.OPERATORS.items():
            optional = name != "Cast"  # any node may need that one; another costs only the nodes that call it
            self._declare(f"aclnn{name}GetWorkspaceSize", (*parameters, *prototypes.PLANNED), optional=optional)
            self._declare(f"aclnn{name}", prototypes.LAUNCH, optional=optional)

    def _declare(
        self, name: str, parameters: Sequence[Any], result: Any = ctypes.c_int32, *, optional: bool = False
    ) -> None:
        function = next((getattr(library, name) for library in self._libraries if hasattr(library, name)), None)
        if function is not None:
            function.argtypes = [ctypes.POINTER(each.type) if isinstance(each, Out) else each for each in parameters]
            function.restype = result
            self.functions[name] = function
        elif not optional:
            raise Unavailable(f"this CANN toolkit lacks {name}", remedy="upgrade it and its operator package")


def _load_first(choices: Sequence[list[str]], subject: str, remedy: str) -> list[ctypes.CDLL]:
    """Load the first set of libraries that is complete, or raise `Unavailable`."""
    for names in choices:
        libraries = []
        for name in names:
            if (library := _load(name)) is None:
                break
            libraries.append(library)
        else:
            return libraries
    wanted = " or ".join(names[-1] for names in choices)
    raise Unavailable(f"{subject} missing (there is no {wanted})", remedy=remedy)


def _load(name: str) -> ctypes.CDLL | None:
    """Load a library, or return None if it does not exist. If it exists and fails to load, raise `Unavailable`."""
    home = os.environ.get("ASCEND_HOME_PATH")  # set_env.sh sets it, beside LD_LIBRARY_PATH
    path = Path(home, "lib64", name) if home else name
    try:
        return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # the operator libraries use one another's symbols
    except OSError as error:
        if "libascend_hal" in str(error):
            remedy = "install it, and put its lib64/driver folder on LD_LIBRARY_PATH"
            raise Unavailable(f"the Ascend driver is missing ({error})", remedy=remedy) from error
        if os.name != "posix" or (str(error).startswith(f"{path}:") and "No such file" in str(error)):
            return None
        raise Unavailable(
            f"{name} does not load ({error})", remedy="source CANN's set_env.sh, or reinstall it"
        ) from error
