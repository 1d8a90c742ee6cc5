import os
import subprocess
import sys


def python(*arguments, status=0, stdin="", **environment):
    """Runs a fresh interpreter. A variable given as None is removed."""
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", env=variables, timeout=120)
    assert finished.returncode == status, finished.stderr
    return finished
