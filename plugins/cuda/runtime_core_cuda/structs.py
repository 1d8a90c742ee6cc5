"""ctypes mirrors of the structs that kernels take by value. The headers in kernels/ document their fields."""

from ctypes import Structure, c_float, c_int, c_uint64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Step(Structure):
    _fields_ = (
        *_fields(c_uint64, "sequences tokens positions slots rows starts past_lengths block_tables"),
        *_fields(c_uint64, "window_slots window_tables"),
        ("table_width", c_int),
    )


class Cache(Structure):
    _fields_ = (("blocks", c_uint64), *_fields(c_int, "heads head_size padded_size windowed"))


class Matrix(Structure):
    _fields_ = (*_fields(c_uint64, "low high scales offsets"), *_fields(c_int, "bits zero groups chunks"))


class Side(Structure):
    _fields_ = (("matrix", Matrix), *_fields(c_uint64, "bias computed"))


class Product(Structure):
    _fields_ = (
        *_fields(Side, "upper lower"),
        ("cache", Cache),
        *_fields(c_uint64, "frequencies residual out"),
        *_fields(c_int, "ending target width pairs span first_tile"),
    )


MOST_PRODUCTS = 3


class Projection(Structure):
    _fields_ = (
        ("products", Product * MOST_PRODUCTS),
        *_fields(c_uint64, "source gain"),
        ("epsilon", c_float),
        *_fields(c_int, "columns stride count"),
    )


class Attention(Structure):
    _fields_ = (
        ("cache", Cache),
        *_fields(c_uint64, "queries out partials arrivals"),
        *_fields(c_int, "group causal window"),
        ("scale", c_float),
    )
