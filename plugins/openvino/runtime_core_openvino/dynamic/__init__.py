"""Dynamic shapes, for the CPU and the GPU: one compiled model with paged attention runs every step."""
