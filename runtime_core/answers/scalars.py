"""The spellings of JSON's strings and numbers that llguidance's `%json` forbids, although they are valid."""

import itertools
import json
from collections import defaultdict
from decimal import Decimal

from runtime_core.answers.schemas import Part

# One character of a string. A surrogate pair counts as one, and half a pair is no character.
CHARACTER = (
    r'/[^"\\\x00-\x1f]|\\["\\\/bfnrt]'
    r"|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})/"
)
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_DECADES = (  # the bounds of a positive and of a negative mantissa
    [("minimum", Decimal(1)), ("exclusiveMaximum", Decimal(10))],
    [("exclusiveMinimum", Decimal(-10)), ("maximum", Decimal(-1))],
)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def spellings(text: str) -> list[str]:
    """A JSON string as Lark literals: as it is, and with the escapes that common encoders write."""
    plain, escaped = (json.dumps(text, ensure_ascii=ascii_only) for ascii_only in (False, True))
    capitals = "".join(_with_capitals(json.dumps(character)[1:-1]) for character in text)
    texts = [plain, escaped, f'"{capitals}"']
    return list(map(literal, dict.fromkeys(texts + [each.replace("/", "\\/") for each in texts])))


def _with_capitals(escape: str) -> str:
    return escape.upper().replace("U", "u") if escape.startswith("\\u") else escape


def scientific_forms(part: Part) -> list[tuple[Part, str]]:
    """A bounded number with an exponent, as pairs of a mantissa's schema and a regular expression for its exponents.

    Without these, a model that means 2.5e-05 is made to stop at 2.5.
    """
    exponents: dict[str, list[int]] = defaultdict(list)  # by the mantissa's schema
    for exponent, decade in itertools.product(range(-99, 100), _DECADES):
        bounds = [*decade, *((name, Decimal(str(part[name])).scaleb(-exponent)) for name in BOUNDS if name in part)]
        # The tightest bound on each side. Of two equal ones, that is the exclusive one.
        low, is_above = max((bound, name != "minimum") for name, bound in bounds if name in BOUNDS[:2])
        high, may_equal = min((bound, name == "maximum") for name, bound in bounds if name in BOUNDS[2:])
        if low < high or (low == high and may_equal and not is_above):
            names = "exclusiveMinimum" if is_above else "minimum", "maximum" if may_equal else "exclusiveMaximum"
            exponents[json.dumps({"type": "number", names[0]: float(low), names[1]: float(high)})].append(exponent)
    return [(json.loads(mantissa), _exponent_pattern(each)) for mantissa, each in exponents.items()]


def _exponent_pattern(exponents: list[int]) -> str:
    signed = (f"-0*{-each}" if each < 0 else rf"\+?0*{each}" for each in exponents)
    return f"/[eE]({'|'.join(signed)})/"
