"""Measures mixtures of experts beside llama.cpp and ik_llama.cpp, and writes the figures into the docs."""

from benchmarks.experts.random_model import random_model
from benchmarks.experts.report import MAPPED, PACKED, write_report
from benchmarks.peers.contenders import Contenders, parse_arguments
from benchmarks.prepare import model_file, model_folder
from tests.support.reference import load_with_weights_of

arguments = parse_arguments("experts", __doc__)
work = arguments.work
real = {name: model_file(work, name) for name in ("Granite-Q8_0", "Granite-Q4_K_M")}
files = real | {"Random-Q4_K": random_model(work / "Random-Q4_K.gguf", vocabulary_of=real["Granite-Q8_0"])}
ours = {name: {"settings": {"backend_options": {"experts": name.lower()}}} for name in (PACKED, MAPPED)}
contenders = Contenders(arguments, "experts", ours)
contenders.measure(files)
for name, file in real.items():
    if "divergence" not in contenders.results[name]:
        reference = load_with_weights_of(model_folder("Granite"), file)
        contenders.results[name]["divergence"] = contenders.runs.divergence(file, reference)
        contenders.save()
write_report(contenders.results, files)
