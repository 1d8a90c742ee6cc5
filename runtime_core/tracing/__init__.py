"""Logs and traces. Logging is the standard library's, under the logger "runtime_core", with one more level."""

import logging

TRACE = 5  # below DEBUG, for lines that are logged on every step
logging.addLevelName(TRACE, "TRACE")
