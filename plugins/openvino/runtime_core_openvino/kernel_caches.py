"""On the CPU, OpenVINO generates kernels for each number of tokens, and by default keeps 400 MB of them."""

import functools
import os

import numpy as np

from runtime_core_openvino.vendor import op, ov

KEPT_KERNELS = 160  # by each compiled model: about 40 MB, and enough for 16 or more sizes of step
_ONEDNN_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


@functools.cache
def turn_off_process_wide_cache() -> None:
    """oneDNN keeps a second copy, which outlives every model. It reads this variable once, at its first product."""
    if _ONEDNN_CAPACITY not in os.environ:
        os.environ[_ONEDNN_CAPACITY] = "0"
        try:
            x = op.parameter([1, 1, 8, 8], np.float32)
            ov.Core().compile_model(ov.Model([op.matmul(x, x, False, False)], [x]), "CPU", {"INFERENCE_NUM_THREADS": 1})
        finally:
            del os.environ[_ONEDNN_CAPACITY]  # other libraries have a oneDNN of their own
