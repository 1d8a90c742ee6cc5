"""Every C function, constant and structure that the plugin uses."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any, NamedTuple


class Constant(IntEnum):
    """The values of CANN's enumerations and error codes, under the names that its headers give them."""

    ACL_FLOAT = 0
    ACL_FLOAT16 = 1
    ACL_INT8 = 2
    ACL_INT32 = 3
    ACL_INT64 = 9
    ACL_BOOL = 12
    ACL_BF16 = 27
    ACL_INT4 = 29
    ACL_FORMAT_ND = 2
    ACL_MEMCPY_HOST_TO_DEVICE = 1
    ACL_MEMCPY_DEVICE_TO_HOST = 2
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3
    ACL_MEM_MALLOC_HUGE_FIRST = 0
    ACL_HBM_MEM = 1
    ACL_HBM_MEM_HUGE = 4
    ACL_MEM_HANDLE_TYPE_NONE = 0
    ACL_MEM_ALLOCATION_TYPE_PINNED = 0
    ACL_MEM_LOCATION_TYPE_DEVICE = 1
    ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1
    ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1
    ACL_ERROR_REPEAT_INITIALIZE = 100002
    ACL_ERROR_BAD_ALLOC = 200000
    ACL_ERROR_API_NOT_SUPPORT = 200001
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT = 207000
    ACL_ERROR_RT_MEMORY_ALLOCATION = 207001
    ACL_ERROR_RT_NO_STREAM_RESOURCE = 207008
    ACL_ERROR_RT_DEVICE_OOM = 207018


class Enum(c_int):
    """The ctypes type of a parameter or field that has any C enum type."""


class MemLocation(Structure):
    _fields_ = (("id", c_uint32), ("type", Enum))


class PhysicalMemProp(Structure):
    _fields_ = (
        ("handleType", Enum),
        ("allocationType", Enum),
        ("memAttr", Enum),
        ("location", MemLocation),
        ("reserve", c_uint64),
    )


class Out(NamedTuple):
    """A pointer through which the function returns a value."""

    type: Any


Handle = Address = c_void_p
_COPY = (Address, c_size_t, Address, c_size_t, Enum)

# The parameters of the functions that return a status.
RUNTIME: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclrtGetDeviceCount": (Out(c_uint32),),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtGetCurrentContext": (Out(Handle),),
    "aclrtSetCurrentContext": (Handle,),
    "aclrtCreateStream": (Out(Handle),),
    "aclrtSynchronizeStream": (Handle,),
    "aclrtDestroyStream": (Handle,),
    "aclrtGetMemInfo": (Enum, Out(c_size_t), Out(c_size_t)),
    "aclrtMalloc": (Out(Address), c_size_t, Enum),
    "aclrtFree": (Address,),
    "aclrtMemcpy": _COPY,
    "aclrtMemcpyAsync": (*_COPY, Handle),
    "aclrtMemsetAsync": (Address, c_size_t, c_int32, c_size_t, Handle),
}
VIRTUAL_MEMORY: dict[str, tuple[Any, ...]] = {
    "aclrtMemGetAllocationGranularity": (POINTER(PhysicalMemProp), Enum, Out(c_size_t)),
    "aclrtReserveMemAddress": (Out(Address), c_size_t, c_size_t, Address, c_uint64),
    "aclrtReleaseMemAddress": (Address,),
    "aclrtMallocPhysical": (Out(Handle), c_size_t, POINTER(PhysicalMemProp), c_uint64),
    "aclrtFreePhysical": (Handle,),
    "aclrtMapMem": (Address, c_size_t, c_size_t, Handle, c_uint64),
    "aclrtUnmapMem": (Address,),
}
CAPTURE: dict[str, tuple[Any, ...]] = {
    "aclmdlRICaptureBegin": (Handle, Enum),
    "aclmdlRICaptureEnd": (Handle, Out(Handle)),
    "aclmdlRIExecuteAsync": (Handle, Handle),
    "aclmdlRIDestroy": (Handle,),
}
TEXTS = ("aclrtGetSocName", "aclGetRecentErrMsg")  # these take nothing, and return a string or NULL

_Dims = POINTER(c_int64)
# The parameters of aclCreate<name>, which returns a descriptor or NULL. aclDestroy<name> frees the descriptor.
DESCRIPTORS: dict[str, tuple[Any, ...]] = {
    "Tensor": (_Dims, c_uint64, Enum, _Dims, c_int64, Enum, _Dims, c_uint64, Address),
    "Scalar": (c_void_p, Enum),
    "IntArray": (_Dims, c_uint64),
    "TensorList": (POINTER(Handle), c_uint64),
}
EXECUTORS = ("aclSetAclOpExecutorRepeatable", "aclDestroyAclOpExecutor")  # these take an executor

_ATTENTION_SETTINGS = (c_int64, c_double, c_int64, c_int64, c_char_p, *(c_int64,) * 5, c_bool, c_int64, c_int64)
# aclnn<name>GetWorkspaceSize takes these parameters and then PLANNED. aclnn<name> itself takes LAUNCH.
OPERATORS: dict[str, tuple[Any, ...]] = {
    "Add": (Handle,) * 4,
    "ArgMax": (Handle, c_int64, c_bool, Handle),
    "BatchMatMul": (Handle, Handle, Handle, c_int8),
    "Cast": (Handle, Enum, Handle),
    "Clamp": (Handle,) * 4,
    "Cumsum": (Handle, c_int64, Enum, Handle),
    "Div": (Handle,) * 3,
    "Exp": (Handle,) * 2,
    "FusedInferAttentionScoreV2": (*(Handle,) * 24, *_ATTENTION_SETTINGS, Handle, Handle),
    "FusedInferAttentionScoreV5": (*(Handle,) * 31, *_ATTENTION_SETTINGS, c_int64, c_int64, Handle, Handle),
    "GeluV2": (Handle, c_int64, Handle),
    "GroupedMatmulV5": (*(Handle,) * 12, *(c_int64,) * 4, *(Handle,) * 4),
    "IndexSelect": (Handle, c_int64, Handle, Handle),
    "InplaceCopy": (Handle,) * 2,
    "InplaceIndexCopy": (Handle, c_int64, Handle, Handle),
    "LogSigmoid": (Handle,) * 2,
    "LtTensor": (Handle,) * 3,
    "Matmul": (Handle, Handle, Handle, c_int8),
    "Mul": (Handle,) * 3,
    "Muls": (Handle,) * 3,
    "NeScalar": (Handle,) * 3,
    "ReduceSum": (Handle, Handle, c_bool, Enum, Handle),
    "RmsNorm": (Handle, Handle, c_double, Handle, Handle),
    "RotaryPositionEmbedding": (Handle, Handle, Handle, c_int64, Handle),
    "Sigmoid": (Handle,) * 2,
    "Silu": (Handle,) * 2,
    "Sin": (Handle,) * 2,
    "Softmax": (Handle, c_int64, Handle),
    "Sort": (Handle, c_bool, c_int64, c_bool, Handle, Handle),
    "Tanh": (Handle,) * 2,
    "WeightQuantBatchMatmulV2": (*(Handle,) * 7, c_int, Handle),
}
PLANNED = (Out(c_uint64), Out(Handle))
LAUNCH = (Address, c_uint64, Handle, Handle)
