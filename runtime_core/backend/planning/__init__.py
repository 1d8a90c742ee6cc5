"""Optional helpers that turn a graph into a list of kernel launches: fusing nodes, and laying out their values."""
