"""Scratch that the parts of a split model share, since they run one after another."""

from runtime_core.backend import Buffer, MemoryPool


class SharedScratch:
    """Lends buffers to programs that keep nothing in them between runs. With `cpu_moe`, each layer has one."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._borrowers: list[Buffer] = []  # a buffer is listed once for each program that has it

    def borrow(self, nbytes: int) -> tuple[Buffer, int]:
        """Return a buffer of at least this size, and the bytes that had to be allocated for it."""
        shared = next((buffer for buffer in self._borrowers if buffer.nbytes >= nbytes), None)
        self._borrowers.append(shared or self._pool.allocate(nbytes))
        return self._borrowers[-1], 0 if shared else nbytes

    def give_back(self, buffer: Buffer) -> None:
        self._borrowers.remove(buffer)
        if buffer not in self._borrowers:
            self._pool.free(buffer)
