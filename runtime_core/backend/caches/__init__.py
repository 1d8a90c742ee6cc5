"""The caches that avoid compiling again: executables in memory, and compiled models on disk."""
