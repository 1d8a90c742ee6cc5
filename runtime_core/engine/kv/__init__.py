"""The engine's side of paged KV: block numbers, block tables and the prefix cache. The scheduler has the bytes."""
