"""The tests' side of the stand-in: its settings, counters and injected failures."""

from ctypes import CDLL, POINTER, c_char_p, c_int64

from plugins.cann.tests.standin.build import toolkit

OUT_OF_MEMORY, OUT_OF_STREAMS, NOT_SUPPORTED, DEVICE_FAULT = 207001, 207008, 207000, 507015
_SETTINGS = (
    *("devices", "memory", "most streams", "least workspace"),
    *("chip", "V5 serves every chip", "captures are invalidated", "executors are cached"),
)
_OBJECTS = (
    *("streams", "graphs", "allocations", "reservations", "physical handles"),
    *("tensors", "scalars", "int arrays", "tensor lists", "executors"),
)


class StandIn:
    """Indexed by the name of a setting, of a kind of live object, or of a function, whose calls it counts."""

    def __init__(self, name="current"):
        self.home = toolkit(name)
        self._library = CDLL(str(self.home / "standin.so"))
        self._library.standin_number.restype = POINTER(c_int64)
        self._library.standin_broken_rule.restype = c_char_p
        self._at_first = {name: self[name] for name in _SETTINGS + _OBJECTS}

    def __getitem__(self, name):
        return self._library.standin_number(name.encode())[0]

    def __setitem__(self, name, value):
        assert name in _SETTINGS
        self._library.standin_number(name.encode())[0] = value

    def fail(self, function, code, *, after=0, times=2**30):
        self._library.standin_inject(function.encode(), code, after, times)

    def heal(self):
        self.fail("", 0, times=0)
        for name in _SETTINGS:
            self[name] = self._at_first[name]

    def broken_rule(self):
        """The first since it was last asked, or an empty string."""
        return self._library.standin_broken_rule().decode()

    def leaks(self):
        return {name: self[name] - self._at_first[name] for name in _OBJECTS if self[name] != self._at_first[name]}
