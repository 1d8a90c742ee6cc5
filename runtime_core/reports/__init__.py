"""Reports that need no loaded model: the machine's devices, a model's headers, and the disk cache.

`downloads` is imported apart, since the hub's client is slow to import.
"""

from runtime_core.reports.disk_cache import cache_info, clear_cache
from runtime_core.reports.hardware import devices
from runtime_core.reports.model import inspect

__all__ = ["cache_info", "clear_cache", "devices", "inspect"]
