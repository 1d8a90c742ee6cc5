"""Device memory: the raw calls that a plugin provides, and the pool and strategies over them."""
