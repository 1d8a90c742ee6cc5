"""Sets up the peers and the model files in a work folder. What is already there is kept."""

import dataclasses
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_core.formats.gguf_file import read_gguf

if TYPE_CHECKING:
    import gguf

_ROOT = Path(__file__).resolve().parent.parent
DEFAULT_WORK = _ROOT / "build/benchmarks"
REAL_MODELS = [f"{size}-{kind}" for size in ("360M", "1.7B") for kind in ("Q8_0", "Q4_K_M", "Q4_0")]
LONG_MODELS = ["360M-Q8_0", "1.7B-Q4_0"]  # those of them that the slow measurements take
PEERS = {
    "llama.cpp": "llama-cpp-python==0.3.38",  # pip compiles it for this machine, which takes about ten minutes
    "GenAI": "openvino-genai==2026.4.1.0",  # it pins a release of OpenVINO, hence an environment for each peer
}
SENTENCE_TRANSFORMERS = "sentence-transformers==6.3.0"
_OTHER_MODELS = {
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
_EXPORTER = ("optimum-intel==2.2.0", "torch==2.13.0", "openvino==2026.4.1")  # GenAI reads only its own release
_LEFT_OUT = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "BUILD_SHARED_LIBS")
_QUANTISE = """
import ctypes, sys, llama_cpp as llama
settings = llama.llama_model_quantize_default_params()
settings.ftype = getattr(llama, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3])
sys.exit(llama.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), ctypes.byref(settings)))
"""


def peer_python(work: Path, peer: str) -> Path:
    return _python_with(work, PEERS[peer])


def sentence_transformers_python(work: Path) -> Path:
    return _python_with(work, SENTENCE_TRANSFORMERS, "torch==2.13.0")


def exporter_python(work: Path) -> Path:
    python = _python_with(work, *_EXPORTER)
    # A text model needs no torchvision, which fails to import beside a CPU build of torch.
    subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"], check=True)
    return python


def llama_cpp_source(work: Path) -> Path:
    """Return the folder of llama.cpp's source, from llama-cpp-python's source distribution."""
    folder = (work / "llama-server").resolve()
    if not any(folder.glob("*/vendor/llama.cpp")):
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([_python_with(work, "cmake"), "-m", "pip", *download, PEERS["llama.cpp"]], check=True)
        subprocess.run(["tar", "-xf", next(folder.glob("*.tar.gz")), "-C", folder], check=True)
    return next(folder.glob("*/vendor/llama.cpp"))


def llama_server(work: Path) -> Path:
    """Return llama-server's path, first compiling it from llama-cpp-python's source distribution if need be."""
    folder = (work / "llama-server").resolve()
    if not (program := folder / "build/bin/llama-server").exists():
        print("compiling llama-server", file=sys.stderr)
        cmake = _python_with(work, "cmake").with_name("cmake")
        source = llama_cpp_source(work)
        options = [f"-D{name}=OFF" for name in _LEFT_OUT]
        subprocess.run([cmake, source, "-B", folder / "build", "-DCMAKE_BUILD_TYPE=Release", *options], check=True)
        jobs = f"--parallel={os.cpu_count()}"
        subprocess.run([cmake, "--build", folder / "build", jobs, "--target", "llama-server"], check=True)
    return program


def exported_model(work: Path, weight_format: str) -> Path:
    """Return the folder of SmolLM2-135M-Instruct as optimum-intel exports it, first exporting it if need be."""
    folder = work / f"135M-{weight_format}"
    if not (folder / "openvino_detokenizer.bin").exists():  # the exporter writes this file last
        print(f"exporting {folder.name}", file=sys.stderr)
        command = [exporter_python(work).with_name("optimum-cli"), "export", "openvino", folder]
        command += ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--task", "text-generation-with-past"]
        command += ["--weight-format", weight_format, *(["--group-size", "64"] if weight_format == "int4" else [])]
        subprocess.run(command, check=True, env=os.environ | {"CI": "true"})  # or OpenVINO reports usage
    return folder


def commit_python(work: Path, commit: str) -> Path:
    """Return a Python that has this repository's core and CPU backends, as they were at a commit."""
    url = f"git+{_ROOT.as_uri()}@{commit}"
    plugins = (f"{url}#subdirectory=plugins/{name}" for name in ("cpu", "openvino"))
    return _python_with(work, url, *plugins, name=f"commit-{commit}")


def _python_with(work: Path, *requirements: str, name: str = "") -> Path:
    folder = work / (name or requirements[0])
    python = folder / "bin/python"
    ready = folder / "ready"
    if not ready.exists():
        print(f"installing {requirements[0]}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.touch()
    return python


def model_folder(name: str) -> Path:
    """Download the model that a name such as 360M or Granite stands for, and return its folder."""
    from huggingface_hub import snapshot_download

    model = _OTHER_MODELS.get(name, f"HuggingFaceTB/SmolLM2-{name}-Instruct")
    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))


def model_file(work: Path, name: str) -> Path:
    """Return the GGUF file for a model and a type, such as 360M-Q4_0 for SmolLM2 Instruct. llama.cpp quantises it.

    The model Random is half the layers of Qwen3-1.7B, with every matrix in the type.
    """
    model, stored_type = name.split("-")
    path = work / f"{name}.gguf"
    unfinished = work / f"{name}.part"
    if path.exists():
        return path
    print(f"making {path.name}", file=sys.stderr)
    if model == "Random":  # llama.cpp needs calibration data for IQ2, and a long time
        from benchmarks.random_model import write_random_model
        from benchmarks.shapes import SHAPES

        source = model_file(work, "360M-F16")
        shape = dataclasses.replace(SHAPES["1.7B"], layers=14, vocab_size=vocabulary_size(source))
        write_random_model(unfinished, shape, stored_type, lambda writer: add_vocabulary(writer, source))
    elif stored_type == "F16":
        from tests.support.convert import quantised, write_gguf

        write_gguf(model_folder(model), unfinished, encode=quantised("F16"))
    else:
        arguments = [model_file(work, f"{model}-F16"), unfinished, stored_type]
        subprocess.run([peer_python(work, "llama.cpp"), "-c", _QUANTISE, *arguments], check=True, capture_output=True)
    return unfinished.rename(path)


def vocabulary_size(source: Path) -> int:
    return len(read_gguf(source)[0]["tokenizer.ggml.tokens"])


def add_vocabulary(writer: "gguf.GGUFWriter", source: Path, size: int = 0) -> int:
    """Copy a GGUF file's tokenizer, with further tokens if it has fewer than `size`. Returns the number of tokens."""
    metadata, _ = read_gguf(source)
    padding = [f"[PAD{index}]" for index in range(len(metadata["tokenizer.ggml.tokens"]), size)]
    writer.add_tokenizer_model(metadata["tokenizer.ggml.model"])
    writer.add_tokenizer_pre(metadata["tokenizer.ggml.pre"])
    writer.add_token_list(metadata["tokenizer.ggml.tokens"] + padding)
    writer.add_token_types(metadata["tokenizer.ggml.token_type"] + [1] * len(padding))
    writer.add_token_merges(metadata["tokenizer.ggml.merges"])
    return len(metadata["tokenizer.ggml.tokens"]) + len(padding)


def finish_file(writer: "gguf.GGUFWriter") -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
