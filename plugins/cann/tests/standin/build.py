"""Compiles the stand-in, and lays it out as CANN's toolkits are. `python build.py` prints the usual one's folder."""

import hashlib
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

SOURCES = Path(__file__).parent
CACHE = user_cache_path("runtime-core-cann-tests")
COMPILER = [os.environ.get("CXX", "g++"), "-std=c++17", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden"]

_SPLIT = ["libacl_rt.so", "libnnopbase.so", "libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"]
# Each toolkit's libraries, and the symbols that it lacks.
TOOLKITS = {
    "current": (_SPLIT, []),
    "old": (["libascendcl.so", "libnnopbase.so", "libopapi.so"], ["aclmdlRI*", "aclrt*Physical", "aclrt*apMem"]),
    "without casts": (_SPLIT, ["aclnnCast*"]),
    "without experts": (_SPLIT, ["aclnnGroupedMatmul*", "aclnnSigmoid*", "aclnnFusedInferAttentionScoreV5*"]),
    "without V2": (_SPLIT, ["aclnnFusedInferAttentionScoreV2*"]),
}


@cache
def toolkit(name="current"):
    """A folder to set ASCEND_HOME_PATH to."""
    sources = sorted(path for path in SOURCES.iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr((platform.uname(), COMPILER)).encode())
    folder = CACHE / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "rest.o").exists():
            _compile(folder)
        if not (folder / name / "lib64").exists():
            _link(folder, folder / name, *TOOLKITS[name])
    return folder / name


def _compile(folder):
    """All but the inner loops make one unit, since the standard library's headers take most of the time."""
    speed = ["-O3", "-march=native", "-fopenmp-simd", "-ffp-contract=fast"]
    subprocess.run([*COMPILER, *speed, "-c", SOURCES / "numerics.cpp", "-o", folder / "numerics.o"], check=True)
    rest = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")) if path.stem != "numerics")
    subprocess.run([*COMPILER, "-O1", "-xc++", "-c", "-", "-o", folder / "rest.o"], input=rest.encode(), check=True)


def _link(objects, home, libraries, omitted):
    (staging := home / "staging").mkdir(parents=True, exist_ok=True)
    hidden = "".join(f"{pattern};" for pattern in [*omitted, "_Z*"])
    (home / "symbols").write_text(f"{{ local: {hidden} }};")
    flags = ["-shared", f"-Wl,-Bsymbolic,--version-script={home / 'symbols'}", "-o", home / "standin.so"]
    subprocess.run([*COMPILER, *objects.glob("*.o"), *flags], check=True)
    for library in libraries:
        (staging / library).symlink_to(home / "standin.so")
    staging.rename(home / "lib64")


if __name__ == "__main__":
    print(toolkit())
