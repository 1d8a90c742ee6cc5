from runtime_core.graph import WEIGHT_TYPES
from runtime_core.testing.tiny import random_weight
from runtime_core_cuda import packing


def test_weights_stay_quantised_and_take_what_is_estimated():
    bits = {}
    for name in WEIGHT_TYPES:
        weight = random_weight("w", 16, 1024, type_name=name)
        sizes = {plane: values.nbytes for plane, values in packing.pack(weight, slice(None)).items()}
        assert sizes == {plane: 16 * size for plane, size in packing.row_bytes(weight).items()}
        bits[name] = 8 * sum(sizes.values()) / (16 * 1024)
    legacy = {"Q8_0": 8.5, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6}
    k_types = {"Q2_K": 4, "Q3_K": 4, "Q4_K": 5, "Q5_K": 6, "Q6_K": 7}
    widened = {"IQ1_S": 3, "IQ1_M": 6, "IQ2_XXS": 8.5, "IQ2_XS": 9, "IQ2_S": 9, "IQ3_XXS": 6.5, "IQ3_S": 5.5}
    widened |= {"IQ4_NL": 8.5, "IQ4_XS": 8.5, "TQ1_0": 2.5, "TQ2_0": 2.5}
    assert bits == {"F32": 16, "F16": 16, "BF16": 16, "MXFP4": 4.5, "NVFP4": 5, **legacy, **k_types, **widened}
