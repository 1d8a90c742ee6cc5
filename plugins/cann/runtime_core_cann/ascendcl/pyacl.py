"""A `Binding` that calls Huawei's Python module pyACL, and the choice between it and ctypes."""

import importlib
from ctypes import Structure
from types import ModuleType
from typing import Any

from runtime_core.errors import Unavailable
from runtime_core_cann.ascendcl.binding import Binding
from runtime_core_cann.ascendcl.toolkit import Toolkit

# Graph capture has no pyACL form, so it stays on ctypes.
_IN_ACL = {"aclInit": "init", "aclrtGetSocName": "get_soc_name", "aclGetRecentErrMsg": "get_recent_err_msg"}
_IN_ACL_RT = {
    "aclrtGetDeviceCount": "get_device_count",
    "aclrtSetDevice": "set_device",
    "aclrtResetDevice": "reset_device",
    "aclrtGetCurrentContext": "get_context",
    "aclrtSetCurrentContext": "set_context",
    "aclrtCreateStream": "create_stream",
    "aclrtSynchronizeStream": "synchronize_stream",
    "aclrtDestroyStream": "destroy_stream",
    "aclrtGetMemInfo": "get_mem_info",
    "aclrtMalloc": "malloc",
    "aclrtFree": "free",
    "aclrtMemcpy": "memcpy",
    "aclrtMemcpyAsync": "memcpy_async",
    "aclrtMemsetAsync": "memset_async",
    "aclrtMemGetAllocationGranularity": "mem_get_allocation_granularity",
    "aclrtReserveMemAddress": "reserve_mem_address",
    "aclrtReleaseMemAddress": "release_mem_address",
    "aclrtMallocPhysical": "malloc_physical",
    "aclrtFreePhysical": "free_physical",
    "aclrtMapMem": "map_mem",
    "aclrtUnmapMem": "unmap_mem",
}


class PyaclBinding(Binding):
    """Calls the runtime through pyACL. A function that pyACL lacks goes through ctypes, to the same library."""

    name = "pyACL"

    def __init__(self, toolkit: Toolkit, acl: ModuleType) -> None:
        self._wrappers = {
            function: getattr(module, wrapper)
            for module, names in ((acl, _IN_ACL), (acl.rt, _IN_ACL_RT))
            for function, wrapper in names.items()
            if hasattr(module, wrapper)
        }
        super().__init__(toolkit)

    def attempt(self, function: str, *inputs: Any) -> tuple[Any, ...]:
        if function not in self._wrappers:
            return super().attempt(function, *inputs)
        result = self._wrappers[function](*(_pyacl_argument(value) for value in inputs if value is not None))
        return result if isinstance(result, tuple) else (result,)

    def text(self, function: str) -> str | None:
        return self._wrappers[function]() if function in self._wrappers else super().text(function)


def choose_binding(wanted: str = "auto") -> tuple[Binding, str | None]:
    """Return the binding for `auto`, `pyacl` or `ctypes`, and the reason why an `acl` module was unusable, if any."""
    acl, problem = (None, None) if wanted == "ctypes" else _import_pyacl()
    try:
        toolkit = Toolkit()
    except Unavailable as error:
        if problem is None:
            raise
        raise Unavailable(f"{problem}, and {error.cause}", remedy=error.remedy) from error
    if acl is not None:
        return PyaclBinding(toolkit, acl), None
    if wanted == "pyacl":
        remedy = "source CANN's set_env.sh, or use binding=ctypes"
        raise Unavailable(problem or "pyACL (the module acl) is missing", remedy=remedy)
    return Binding(toolkit), problem


def _import_pyacl() -> tuple[ModuleType | None, str | None]:
    """Return pyACL or None, and the problem if a module named `acl` exists but cannot be used."""
    try:
        acl = importlib.import_module("acl")
    except Exception as error:  # it may be anyone's module, or built for another Python
        if isinstance(error, ModuleNotFoundError) and error.name == "acl":
            return None, None
        return None, f"the module acl does not import ({type(error).__name__}: {error!s:.200})"
    if not hasattr(getattr(acl, "rt", None), "malloc"):
        return None, "the module acl is not Huawei's pyACL (the package pyacl is unrelated: pip uninstall pyacl)"
    return acl, None


def _pyacl_argument(value: Any) -> Any:
    """Convert an argument for pyACL, which takes only built-in integers, and dicts in place of structures."""
    if isinstance(value, Structure):
        return {name: _pyacl_argument(getattr(value, name)) for name, *_ in value._fields_}
    return int(getattr(value, "value", value))
