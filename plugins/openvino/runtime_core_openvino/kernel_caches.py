"""Bounds OpenVINO's CPU kernel caches. It generates kernels for each number of tokens, and by default keeps 400 MB."""

import functools
import os

import numpy as np

from runtime_core_openvino.vendor import op, ov

KEPT_KERNELS = 160  # for each compiled model: about 40 MB, and enough for 16 or more sizes of step
_ONEDNN_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


@functools.cache
def turn_off_process_wide_cache() -> None:
    """Turn off the kernel cache of OpenVINO's oneDNN, which is a second copy and outlives every model.

    oneDNN reads its variable once, at its first matrix product, so a tiny model is compiled while the variable is set.
    A value that the user has set is left alone.
    """
    if _ONEDNN_CAPACITY not in os.environ:
        os.environ[_ONEDNN_CAPACITY] = "0"
        try:
            x = op.parameter([1, 1, 8, 8], np.float32)
            settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}  # which every CPU has
            ov.Core().compile_model(ov.Model([op.matmul(x, x, False, False)], [x]), "CPU", settings)
        finally:
            del os.environ[_ONEDNN_CAPACITY]  # other libraries' copies of oneDNN must not see it
