"""Launchers, each of which queues the kernels of one node or fused projection."""
