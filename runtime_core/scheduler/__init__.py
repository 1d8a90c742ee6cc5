"""Places a graph on a device, and takes each step through key, cache, reuse check and run."""

from runtime_core.scheduler.placement import Placement, choose_device
from runtime_core.scheduler.scheduler import Scheduler

__all__ = ["Placement", "Scheduler", "choose_device"]
