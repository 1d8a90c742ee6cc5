"""The route of the CPU and the GPU: one compiled model for every step, with paged attention."""
