"""ctypes mirrors of the structs that kernels take by value. The headers in kernels/ document their fields."""

from ctypes import Structure, c_float, c_int, c_uint64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Step(Structure):
    _fields_ = (
        *_fields(
            c_uint64, "sequences token_count row_count tokens positions slots rows starts past_lengths block_tables"
        ),
        *_fields(c_uint64, "window_slots window_tables sources targets replayed tentative"),
        ("table_width", c_int),
    )


class Cache(Structure):
    _fields_ = (("blocks", c_uint64), *_fields(c_int, "heads head_size padded_size windowed"))


class Matrix(Structure):
    _fields_ = (*_fields(c_uint64, "low high scales offsets"), *_fields(c_int, "bits zero groups chunks bfloat fp4"))


class Side(Structure):
    _fields_ = (("matrix", Matrix), *_fields(c_uint64, "bias computed"))


class Product(Structure):
    _fields_ = (
        *_fields(Side, "upper lower"),
        ("cache", Cache),
        *_fields(c_uint64, "frequencies residual out"),
        *_fields(c_int, "ending target width pairs span first_tile"),
        *_fields(c_float, "limit steepness"),
    )


class Rows(Structure):
    _fields_ = (*_fields(c_uint64, "count groups choices"), *_fields(c_int, "sharing heads"))


MOST_PRODUCTS = 3


class Projection(Structure):
    _fields_ = (
        ("products", Product * MOST_PRODUCTS),
        ("rows", Rows),
        *_fields(c_uint64, "source gain"),
        ("epsilon", c_float),
        *_fields(c_int, "columns stride count"),
    )


class Attention(Structure):
    _fields_ = (
        ("cache", Cache),
        *_fields(c_uint64, "queries rotated_queries sinks two_way out partials arrivals"),
        *_fields(c_int, "group value_size causal window wide_rows spare_blocks"),
        ("scale", c_float),
    )


class Heads(Structure):
    _fields_ = (
        ("cache", Cache),
        *_fields(c_uint64, "queries keys values query_gain key_gain value_gain frequencies turns out"),
        ("epsilon", c_float),
        ("query_heads", c_int),
    )


class Router(Structure):
    _fields_ = (
        *_fields(c_uint64, "logits bias out"),
        *_fields(c_int, "experts active renormalise groups active_groups"),
    )


class Choices(Structure):
    _fields_ = (
        *_fields(c_uint64, "routing rows experts sorted groups group_count"),
        *_fields(c_int, "expert_count active"),
    )


class Slots(Structure):
    _fields_ = (("floats", c_uint64), ("size", c_int))


class Delta(Structure):
    _fields_ = (
        ("slots", Slots),
        *_fields(c_uint64, "qkv a b rate bias out"),
        *_fields(c_int, "key_heads key_size value_heads value_size tiled"),
    )


class Mamba(Structure):
    _fields_ = (
        ("slots", Slots),
        *_fields(c_uint64, "xbc dt rate bias skip out"),
        *_fields(c_int, "heads head_size groups state_size"),
    )
