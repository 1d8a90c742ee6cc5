import signal
import sys

from benchmarks.accelerator.command import main

signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the model's file is deleted
sys.exit(main(sys.argv[1:]))
