"""Device memory. A plugin provides an `Allocator`, and the core builds a `MemoryPool` and its strategies on that."""
