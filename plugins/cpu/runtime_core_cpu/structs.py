"""ctypes mirrors of the structs and enums of native/plan.h and native/isa.h, which document their fields."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_float, c_int, c_size_t, c_void_p

EMBED, PREPARE, PRODUCT, NORM, ANGLES, ROTATE, STORE_KV, ATTEND, MAP, JOIN, SHIFT, SELECT, ARGMAX = range(13)
ROUTE, GROUP, SCATTER, PREPARE_GROUPED, COMBINE, CONVOLVE, PREPARE_DELTA, DELTA = range(13, 21)
PREPARE_MAMBA, MAMBA, LAYER_NORM, MAP_COLUMNS, GATHER, FIND_RANKS, SHRINK = range(21, 28)

IDENTITY, SILU, GELU, ADD, MULTIPLY, SCALE, SOFTCAP, SIGMOID, ERF_GELU, RELU, CLAMP = range(11)
SQUARED_RELU, CLAMPED_SWIGLU = range(11, 13)

BF16_DOT = 1

KV_TYPES = ("q16", "q8_0", "f16", "f32")

PLACE_BYTES = 16
BAND_BYTES = 12


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels stored first_rows experts bias grid"),
        *_fields(c_int, "type rows columns expanded extensions mapped"),
    )


class Router(Structure):
    _fields_ = _fields(c_int, "experts active sigmoid renormalise groups active_groups")


class Cache(Structure):
    _fields_ = _fields(c_int, "index heads head_size type windowed rotated")


class Recurrent(Structure):
    _fields_ = _fields(c_int, "index slot_floats taps key_heads key_size value_heads value_size tiled")


class Op(Structure):
    _fields_ = (
        *_fields(c_int, "kind selected"),
        *_fields(c_void_p, "x y z out"),
        *_fields(c_int, "width size"),
        *_fields(c_float, "constant limit"),
        ("function", c_int),
        *_fields(Matrix, "matrix gate"),
        *_fields(c_int, "siblings heads prepares"),
        ("cache", Cache),
        *_fields(c_int, "is_values causal window"),
        ("partials", c_void_p),
        ("router", Router),
        *_fields(c_void_p, "places bands"),
        ("recurrent", Recurrent),
        *_fields(c_void_p, "weights runs"),
        *_fields(c_int, "for_adapters lora gate_lora"),
        *_fields(c_void_p, "down up"),
    )


class Step(Structure):
    pass


Step._fields_ = (
    *_fields(c_void_p, "tokens positions starts past_lengths block_tables window_tables rows"),
    *_fields(c_void_p, "sources targets replayed tentative caches"),
    *_fields(c_int, "token_count sequence_count row_count table_width uses_adapters"),
    ("selected", POINTER(Step)),
)


class Isa(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_int, "lanes block_tokens extensions"),
        ("type_named", CFUNCTYPE(c_int, c_char_p)),
        ("packed_bytes", CFUNCTYPE(c_size_t, POINTER(Matrix))),
        ("prepared_bytes", CFUNCTYPE(c_size_t, POINTER(Matrix), c_int)),
        ("pack", CFUNCTYPE(None, c_void_p, POINTER(Matrix))),
        ("run", CFUNCTYPE(None, c_void_p, POINTER(Op), c_int, POINTER(Step))),
    )
