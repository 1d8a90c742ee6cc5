"""`nox` runs every check on this Python. The matrix and the benchmarks run only when named."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "virtualenv"
nox.options.allow_parallel = True
# Bytecode is made as modules are imported. Most of torch never is, and compiling all of it takes a minute.
os.environ.setdefault("PIP_COMPILE", "0")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if links := os.environ.get("PIP_FIND_LINKS"):  # such as a CPU build of torch
    os.environ.setdefault("UV_FIND_LINKS", ",".join(links.split()))
QUICK = "uv|virtualenv"  # for the sessions that need not install as a user would
# Tests fill the cores already, and a thread that waits for a core makes its fellows spin.
QUIET_THREADS = {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# Otherwise pytest imports every package that has a plugin for it, and compiles each anew to rewrite its asserts.
PYTEST = ["pytest", "--disable-plugin-autoload", "-p", "xdist", "-p", "hypothesispytest"]

ROOT = Path(__file__).parent.resolve()
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
ACCELERATORS = ("cann", "cuda")  # tested on stand-ins
ON_THE_CPU = [plugin for plugin in PLUGINS if plugin not in ACCELERATORS]
PYTHONS = ["3.10", "3.11", "3.12", "3.13"]
CUDA_13 = ["runtime-core-cuda[cuda13]", "cuda-toolkit==13.0.*"]  # the oldest NVRTC of 13
ZIG = "ziglang==0.17.1"  # this and the next are as in plugins/cpu/setup.py
WHEELS = ["manylinux_2_17_x86_64", "manylinux_2_17_aarch64", "macosx_11_0_x86_64", "macosx_11_0_arm64", "win_amd64"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@nox.session
def cpu_wheel(session: nox.Session) -> None:
    """Compile the CPU plugin, unless its source is unchanged. Its one wheel serves every Python and every session."""
    folder = _cpu_wheel_folder(session)
    if not any(folder.glob("*.whl")):
        with tempfile.TemporaryDirectory() as scratch:
            copy = _copy_source(ROOT / "plugins/cpu", scratch)
            session.run_install("pip", "wheel", "--no-deps", "--wheel-dir", folder, copy, silent=True)


@nox.session(venv_backend=QUICK, requires=["cpu_wheel"])
def tests(session: nox.Session) -> None:
    """The tests, on every CPU backend and on CUDA's emulation. Arguments after -- go to pytest.

    This is the longest session, so it starts as early as it can.
    """
    plugins = [_plugin(session, name) for name in PLUGINS]
    session.install(*_group("test"), "--editable=.", *plugins, *(CUDA_13 if sys.platform == "linux" else []))
    session.env["CUDA_VISIBLE_DEVICES"] = ""  # or `auto` would choose a real GPU
    _pytest(session)


@nox.session(venv_backend=QUICK)
def lint(session: nox.Session) -> None:
    """Ruff's rules and format, on all code."""
    session.install(*_group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(venv_backend=QUICK)
def types(session: nox.Session) -> None:
    """Strict mypy, on the source."""
    session.install(*_group("types"), *_editable([]))
    session.run("mypy")


@nox.session(venv_backend=QUICK)
def layers(session: nox.Session) -> None:
    """Who may import what."""
    session.install(*_group("layers"))
    session.run("lint-imports", env={"PYTHONPATH": os.pathsep.join([".", *(f"plugins/{name}" for name in PLUGINS)])})


@nox.session(default=False)
def cuda(session: nox.Session) -> None:
    """CUDA's part of `tests`, in full: NVRTC compiles the kernels, and an emulation runs them. No GPU is needed."""
    if sys.platform != "linux":
        session.skip("the emulation needs Linux")
    session.install(*_group("test"), *_editable(["cuda"]), *CUDA_13)
    session.env["RUNTIME_CORE_TEST_EVERYTHING"] = "1"
    _pytest(session, "plugins/cuda/tests")


@nox.session(default=False)
def cuda12(session: nox.Session) -> None:
    """The same on CUDA 12, without transformers, whose torch would bring CUDA 13."""
    session.install(*_group("pytest"), *_editable(["cuda[cuda12]"]))
    session.env["RUNTIME_CORE_TEST_EVERYTHING"] = "1"
    _pytest(session, "plugins/cuda/tests")


@nox.session(venv_backend=QUICK)
def cann(session: nox.Session) -> None:
    """The CANN plugin, on a stand-in for Huawei's libraries. No NPU is needed."""
    if sys.platform != "linux":
        session.skip("the stand-in needs Linux")
    session.install(*_group("pytest"), *_editable(["cann"]))
    _pytest(session, "plugins/cann/tests")


@nox.session(venv_backend=QUICK)
def serving(session: nox.Session) -> None:
    """The page in Chromium, and every test that needs Ray. One process, since each starts a large one."""
    plugins = [_plugin(session, name) for name in PLUGINS if name != "cpu"]  # for the resources that replicas reserve
    session.install(*_group("pytest"), *_group("browser"), "--editable=.[ray]", *plugins)
    paths = ["tests/page", "tests/cluster", "tests/release/test_surface.py"]
    session.run(*PYTEST, *paths, *session.posargs, env=QUIET_THREADS)


@nox.session(reuse_venv=False, requires=["cpu_wheel"])
def install(session: nox.Session) -> None:
    """Install from built wheels as a user would, run a real model away from the checkout, and follow the tutorial."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = _copy_source(ROOT, scratch)
        folders = [copy / "plugins" / name for name in PLUGINS if name != "cpu"]
        session.install(copy, *folders, _plugin(session, "cpu"))  # pip builds a wheel from each folder
    _ask_elsewhere(session)
    _follow_the_tutorial(session, "numpy_backend", "example")


@nox.session(venv_backend=QUICK, default=False)
def torch_example(session: nox.Session) -> None:
    """Install the example backend on torch, check it, and run a real model on it."""
    session.install(*_group("reference"), *_editable([]))
    _follow_the_tutorial(session, "torch_backend", "torch")


@nox.session(default=False, reuse_venv=False)
def install_git(session: nox.Session) -> None:
    """The same from a git URL, which gives the last commit."""
    url = f"git+{ROOT.as_uri()}"
    session.install(url, *(f"{url}#subdirectory=plugins/{plugin}" for plugin in PLUGINS))
    _ask_elsewhere(session)


@nox.session(
    python=PYTHONS, reuse_venv=False, venv_backend=QUICK, default=False, allow_parallel=False, requires=["cpu_wheel"]
)
def matrix(session: nox.Session) -> None:
    """The tests on each Python, with every sweep in full. Arguments after -- go to pytest.

    All of the core's tests run with no plugin. Then each CPU plugin is installed alone, for the tests it can affect.
    """
    uninstall = ["python", "-m", "pip", "uninstall", "--quiet", "--yes"]
    session.env["RUNTIME_CORE_TEST_EVERYTHING"] = "1"
    session.install(*_group("test"), "--editable=.")
    failed = []
    for plugin in [None, *ON_THE_CPU]:
        if plugin:
            session.install("--editable=.", _plugin(session, plugin))
        try:
            _pytest(session, "tests", *([f"plugins/{plugin}/tests", f"--plugin={plugin}"] if plugin else []))
        except nox.command.CommandFailed:  # the other plugins still get their turn
            failed.append(plugin or "no plugin")
        finally:
            if plugin:
                session.run(*uninstall, f"runtime-core-{plugin}")
    if failed:
        session.error(f"tests failed with {' and with '.join(failed)}")


@nox.session(venv_backend=QUICK, default=False, requires=["cpu_wheel"])
def other_cpus(session: nox.Session) -> None:
    """The CPU plugin's kernels under the sanitizers, and emulated for the instruction sets that this CPU lacks."""
    session.install(*_group("pytest"), "--editable=.", _plugin(session, "cpu"), ZIG)
    session.env["RUNTIME_CORE_TEST_EVERYTHING"] = "1"
    _pytest(session, "plugins/cpu/tests/test_other_builds.py")


@nox.session(default=False)
@nox.parametrize("system", WHEELS, ids=WHEELS)
def wheels(session: nox.Session, system: str) -> None:
    """Compile the CPU plugin's wheel for one system, from any other, into dist/."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = _copy_source(ROOT / "plugins/cpu", scratch)
        session.run("pip", "wheel", "--no-deps", "--wheel-dir=dist", copy, env={"RUNTIME_CORE_WHEEL": system})


@nox.session(default=False, requires=["wheels(win_amd64)"])
def windows(session: nox.Session) -> None:
    """Under Wine, check the Windows wheel and run a real model on it. micromamba installs Python for Windows."""
    session.install("uv", "huggingface_hub", ZIG)
    folder = Path(session.create_tmp()).resolve()
    python = folder / "python"
    create = ["create", "-y", "-q", "-p", python, "--platform=win-64", "-c", "conda-forge", "python=3.12"]
    session.run("micromamba", *create, external=True)
    with tempfile.TemporaryDirectory() as scratch:
        target = ["--python-platform=windows", "--python-version=3.12", f"--target={python}/Lib/site-packages"]
        session.run("uv", "pip", "install", *target, _copy_source(ROOT, scratch), *ROOT.glob("dist/*-win_amd64.whl"))
    zig = ["python", "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared", "-ladvapi32"]
    session.run(*zig, "plugins/cpu/tests/wine_random.c", "-o", python / "bcryptprimitives.dll")
    session.run("hf", "download", MODEL, "--include=*.json", "--include=*.safetensors", f"--local-dir={folder}/model")
    # Wine is not to fetch its .NET and its browser, and NumPy needs Microsoft's own C library.
    session.env.update(WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b", WINEPREFIX=f"{folder}/wine", WINEDEBUG="-all")
    session.run("wine", "winecfg", "-v", "win10", external=True)
    command = ["wine", python / "python.exe", "-I", "-m", "runtime_core"]
    _ask(session, "cpu", command, f"Z:{folder}/model")
    session.log(session.run(*command, "check", "--device", "cpu", external=True, silent=True))


@nox.session(default=False)
def llama_cpp(session: nox.Session) -> None:
    """Every family's logits and every pre-tokenizer's ids beside llama.cpp's, which pip compiles.

    If RUNTIME_CORE_TEST_LLAMA_CPP names a folder of llama.cpp's source, its own converter runs too.
    """
    session.install(*_group("test"), *_group("llama-cpp"), *_editable([]))
    _pytest(
        session,
        "tests/test_llama_cpp.py",
        "tests/test_llama_cpp_images.py",
        "tests/test_llama_cpp_embeddings.py",
        "tests/test_conversations.py",
    )


@nox.session(default=False)
def real_experts(session: nox.Session) -> None:
    """A real mixture of experts, Granite, beside transformers. It downloads 2.7 GB and needs 12 GB of memory."""
    session.install(*_group("test"), *_editable(ON_THE_CPU))
    session.run("pytest", "tests/test_real_experts.py", env={"RUNTIME_CORE_TEST_REAL_EXPERTS": "1"})


@nox.session(default=False)
def llama_server(session: nox.Session) -> None:
    """The server's replies beside those of conda-forge's llama-server, which micromamba installs."""
    session.install(*_group("test"), *_editable([]))
    session.run("pytest", "tests/server/test_beside_llama_server.py", env=_with_llama_cpp(session))


@nox.session(venv_backend=QUICK, default=False, requires=["cpu_wheel"])
def llama_perplexity(session: nox.Session) -> None:
    """Perplexity and KL divergence beside those of conda-forge's llama-perplexity, which micromamba installs."""
    session.install(*_group("test"), "--editable=.", _plugin(session, "cpu"))
    session.run("pytest", "tests/test_perplexity.py::test_beside_llama_perplexity", env=_with_llama_cpp(session))


@nox.session(venv_backend=QUICK, default=False, requires=["cpu_wheel"])
def deployment(session: nox.Session) -> None:
    """The commands of the systemd unit and of the Dockerfile. docs/deployment.md lists the programs that they need."""
    session.install(*_group("test"), "docker", "--editable=.", _plugin(session, "cpu"))
    session.run("pytest", "tests/test_deployment.py", *session.posargs, env={"RUNTIME_CORE_TEST_DEPLOYMENT": "1"})


@nox.session(venv_backend=QUICK, default=False, requires=["cpu_wheel"])
def agents(session: nox.Session) -> None:
    """The recipes of docs/agents.md, with every client. npm installs Codex and Claude Code."""
    session.install(*_group("test"), *_group("agents"), "--editable=.", _plugin(session, "cpu"))
    folder = Path(session.create_tmp()).resolve()
    session.run_install(
        "npm", "install", "--prefix", folder, "@openai/codex", "@anthropic-ai/claude-code", external=True
    )
    search = os.pathsep.join([session.bin, str(folder / "node_modules/.bin"), os.environ["PATH"]])
    session.env["RUNTIME_CORE_TEST_AGENTS"] = "1"
    session.run("pytest", "tests/server/test_recipes.py", *session.posargs, env={"PATH": search})


@nox.session(venv_backend=QUICK, default=False)
def fuzz(session: nox.Session) -> None:
    """Thousands of generated schemas: every spelling of a valid value is allowed, and no schema does harm."""
    session.install(*_group("test"), *_editable([]))
    session.env["RUNTIME_CORE_TEST_EVERYTHING"] = "1"
    _pytest(session, "tests/test_json_grammar.py", "tests/test_schema_fuzz.py")


@nox.session(default=False)
def exports(session: nox.Session) -> None:
    """Tiny targets and drafts, really exported by optimum-intel, beside the safetensors that they came from."""
    session.install(*_group("test"), *_editable(["openvino"]))
    exporter = Path(session.create_tmp(), "exporter").resolve()  # apart, since it needs an older transformers
    session.run("python", "-m", "venv", exporter)
    session.run("pip", "--python", exporter, "install", "--quiet", *_group("exporter"))
    session.run("pip", "--python", exporter, "uninstall", "--quiet", "--yes", "torchvision")
    session.env["RUNTIME_CORE_TEST_OPTIMUM"] = str(exporter / "bin/python")
    session.run("pytest", "plugins/openvino/tests/test_real_exports.py")


@nox.session(default=False)
def record_heads(session: nox.Session) -> None:
    """Record what the `speculators` and `dflash` packages make of the tests' tiny drafts."""
    session.install(*_group("heads"), *_group("pytest"), *_editable([]))
    session.install("--no-deps", "speculators==0.9.0", "hs-connectors==0.9.0", "dflash==0.1.0")  # no vision, no audio
    session.run("python", "-m", "tests.support.record_heads")


@nox.session(default=False, allow_parallel=False)
def benchmark(session: nox.Session) -> None:
    """Measure beside llama.cpp, ik_llama.cpp and OpenVINO GenAI, and write the figures into the docs."""
    session.install(*_group("benchmark"), *_editable(PLUGINS))
    session.run("python", "-m", "benchmarks.peers", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_turns(session: nox.Session) -> None:
    """Measure decode beside the memory bandwidth, or `openvino` beside GenAI, in short turns."""
    session.install(*_group("benchmark"), *_editable(PLUGINS))
    session.run("python", "-m", "benchmarks.peers.turns", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_experts(session: nox.Session) -> None:
    """Measure mixtures of experts beside llama.cpp, and ik_llama.cpp's llama-bench, whose path is given after --."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.experts", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_families(session: nox.Session) -> None:
    """Measure cut-down shapes of Gemma 4, gpt-oss, GLM-4.7-Flash and Nemotron 3 beside llama.cpp."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.families", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_images(session: nox.Session) -> None:
    """Measure the time from a picture to the first token, beside llama-server, which is compiled first."""
    session.install(*_group("reference"), "sentencepiece", *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.images", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_hybrids(session: nox.Session) -> None:
    """The same for a model with recurrent layers."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.hybrids", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_embeddings(session: nox.Session) -> None:
    """Measure an embedder beside sentence-transformers, OpenVINO GenAI and llama.cpp."""
    session.install(*_group("reference"), "sentencepiece", *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.embeddings", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_cores(session: nox.Session) -> None:
    """Measure more threads than cores, simulate cores of unequal speeds, and write the figures into the docs."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.cores", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_release(session: nox.Session) -> None:
    """Measure decode and prefill beside the commit given after --, and write the figures into the docs."""
    session.install(*_editable(ON_THE_CPU))
    session.run("python", "-m", "benchmarks.release", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_lora(session: nox.Session) -> None:
    """Measure what an adapter costs, and write the figures into the docs."""
    session.install(*_group("reference"), *_editable(ON_THE_CPU))
    session.run("python", "-m", "benchmarks.lora", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_drafts(session: nox.Session) -> None:
    """Measure decode with drafts over plain decode, and write the figures into the docs."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.drafts", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_server(session: nox.Session) -> None:
    """Measure the server beside our library and llama-server, and write the figures into the docs."""
    session.install(*_group("reference"), *_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.server", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_page(session: nox.Session) -> None:
    """Measure the chat page beside a plain client, and take its picture for the docs."""
    session.install(*_group("reference"), *_group("browser"), *_editable(["cpu"]))
    for module in ("benchmarks.page", "benchmarks.page.picture"):
        session.run("python", "-m", module, *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_agents(session: nox.Session) -> None:
    """Measure an agent's session on each route, and what tools and costly requests cost."""
    session.install(*_editable(["cpu"]))
    session.run("python", "-m", "benchmarks.agents", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_exported(session: nox.Session) -> None:
    """Export a model with optimum-intel, and compare text and speed with OpenVINO GenAI's."""
    session.install(*_editable(["openvino"]))
    session.run("python", "-m", "benchmarks.exported", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def benchmark_cuda(session: nox.Session) -> None:
    """On a GPU: check the CUDA plugin's kernels, and measure it beside transformers. See docs/accelerators.md."""
    session.install(*_group("reference"), *_editable(["cuda[cuda13]"]))
    session.run("python", "-m", "benchmarks.cuda", *session.posargs)


@nox.session(default=False, allow_parallel=False)
def mechanisms(session: nox.Session) -> None:
    """Measure eviction, the pools and a soak, and write the figures into the docs."""
    session.install(*_editable(PLUGINS))
    session.run("python", "-m", "benchmarks.mechanisms", *session.posargs)


def _with_llama_cpp(session: nox.Session) -> dict[str, str]:
    """Install conda-forge's llama.cpp, and return the variables with which its programs are found."""
    peer = Path(session.create_tmp(), "peer").resolve()
    session.run("micromamba", "create", "-y", "-q", "-p", peer, "-c", "conda-forge", "llama.cpp=*=cpu*", external=True)
    return {"PATH": os.pathsep.join([str(peer / "bin"), os.environ["PATH"]])}


def _pytest(session: nox.Session, *folders: str) -> None:
    # Each worker gets a run of neighbouring tests, so a module's fixtures are seldom built twice.
    workers = ["--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal"]
    session.run(*PYTEST, *workers, *folders, *session.posargs, env=QUIET_THREADS)


def _follow_the_tutorial(session: nox.Session, example: str, device: str) -> None:
    session.install(f"./examples/{example}")
    session.run("runtime-core", "check", "--device", device, env=QUIET_THREADS)
    _ask(session, device)


def _ask_elsewhere(session: nox.Session) -> None:
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        session.env["RUNTIME_CORE_CACHE_DIR"] = elsewhere
        for device in ("numpy", *ON_THE_CPU):
            _ask(session, device)
    del session.env["RUNTIME_CORE_CACHE_DIR"]


def _ask(session: nox.Session, device: str, command: Sequence[object] = ("runtime-core",), model: str = MODEL) -> None:
    question = ["-p", "What is the capital of France?", "-n", "20", "--device", device]
    answer = session.run(
        *command, "run", model, *question, env=QUIET_THREADS, silent=True, external=command[0] == "wine"
    )
    if "Paris" not in str(answer):
        session.error(f"{device} answered {answer!r}")


def _copy_source(folder: Path, scratch: str) -> Path:
    """Copy a folder without the products of earlier builds, since a build writes into its tree."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.so", "*.dll", "*.egg-info")
    return shutil.copytree(folder, Path(scratch, "source"), ignore=leftovers)


def _cpu_wheel_folder(session: nox.Session) -> Path:
    """The folder for the CPU plugin's wheel. It is named by a digest of the source, so no wheel is ever stale."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as scratch:
        copy = _copy_source(ROOT / "plugins/cpu", scratch)
        for path in sorted(path for path in copy.rglob("*") if path.is_file()):
            digest.update(bytes(path.relative_to(copy)) + path.read_bytes())
    return session.cache_dir.resolve() / f"cpu-{digest.hexdigest()[:16]}"


def _plugin(session: nox.Session, name: str) -> str:
    """The argument that installs a plugin: the CPU plugin's wheel, which `cpu_wheel` built, or another's folder."""
    if name == "cpu":
        (wheel,) = _cpu_wheel_folder(session).glob("*.whl")
        return str(wheel)
    return f"--editable=plugins/{name}"


def _group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def _editable(plugins: list[str]) -> list[str]:
    return [f"--editable={folder}" for folder in (".", *(f"plugins/{plugin}" for plugin in plugins))]
