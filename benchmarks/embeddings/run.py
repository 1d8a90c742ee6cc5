"""Embeds each turn's texts with one library, in that library's own environment."""

import json
import sys
import time

import numpy as np

BATCH = 32  # sentence-transformers' default


def runtime_core(model, threads, activations=None, quantize=None):
    from runtime_core import LLM

    options = activations and {"activations": activations}
    llm = LLM(model, device="cpu", threads=threads, quantize=quantize, backend_options=options)
    llm.warm_up()
    return llm.embed


def sentence_transformers(model, threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    encoder = SentenceTransformer(model, device="cpu")
    return lambda texts: encoder.encode(texts, batch_size=BATCH)


def genai(model, threads, batch):
    """GenAI pads all texts of a call to the longest, so it is given them as sentence-transformers would: by length."""
    from openvino_genai import TextEmbeddingPipeline

    config = TextEmbeddingPipeline.Config(pooling_type=TextEmbeddingPipeline.PoolingType.MEAN)
    pipeline = TextEmbeddingPipeline(model, "CPU", config, INFERENCE_NUM_THREADS=threads)

    def embed(texts):
        order = np.argsort([-len(text) for text in texts], kind="stable")
        batches = ([texts[n] for n in order[start : start + int(batch)]] for start in range(0, len(texts), int(batch)))
        return np.vstack([pipeline.embed_documents(each) for each in batches])[np.argsort(order)]

    return embed


def llama_cpp(model, threads):
    """Its attention spans a whole batch, so it gets the smallest batch that holds any of the texts."""
    from llama_cpp import Llama

    sizes = {"n_ctx": 256, "n_batch": 256, "n_ubatch": 256, "n_threads": threads, "n_threads_batch": threads}
    llama = Llama(model, embedding=True, verbose=False, **sizes)
    return lambda texts: llama.embed(texts, normalize=True)


def main():
    job, threads, library, model, *options = sys.argv[1:]
    with open(job, encoding="utf-8") as file:
        turns = json.load(file)
    embed = globals()[library](model, int(threads), *options)
    embed(turns[0][::16])
    print("{}", flush=True)
    for line in sys.stdin:
        texts = turns[json.loads(line)["seed"]]
        started = time.perf_counter()
        vectors = embed(texts)
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "vectors": np.asarray(vectors).tolist()}), flush=True)


main()
