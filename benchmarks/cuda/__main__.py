"""Runs benchmarks.accelerator on the first GPU: on random weights, or on a real model."""

import argparse
import sys

from benchmarks.accelerator.command import main

parser = argparse.ArgumentParser(
    prog="python -m benchmarks.cuda", description=__doc__, epilog="For more options, use benchmarks.accelerator."
)
parser.add_argument("model", nargs="?", help="a folder or a hub id")
parser.add_argument("--rounds", type=int, default=4, choices=range(2, 100), metavar="N")
arguments = parser.parse_args()
# A real model may have to be downloaded, and may be one that torch cannot compile.
real = ["--model", arguments.model, "--no-compile", "--minutes", "60", "--patience", "120"] if arguments.model else []
sys.exit(main(["--device", "cuda:0", "--rounds", str(arguments.rounds), *real]))
