"""Tiny random embedders and rerankers, saved as sentence-transformers saves them, and their answers by transformers."""

import json
import re
from collections import Counter

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import models, pre_tokenizers, processors

from tests.support.reference import PASSAGE
from tests.support.tiny import BOS, END, VOCAB_SIZE, _mean_and_spread, _tokenizer

WORDS = PASSAGE.split()
TEXTS = ["", "Caf\xe9 \u65e5\u672c  x", *(" ".join(WORDS[n : 2 * n + 1]) for n in (0, 3, 8, 15, 21))]
QUERY = "What is it about?"
LONGEST = 128
PAIR_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>answer{% endif %}"
)
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": None}
_SETTINGS = {
    "bert": {"max_position_embeddings": LONGEST},
    "xlm-roberta": {"max_position_embeddings": LONGEST + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "qwen3": _DECODER | {"max_position_embeddings": LONGEST},
    "gemma3_text": _DECODER
    | {
        "max_position_embeddings": LONGEST,
        "use_bidirectional_attention": True,
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 16,
    },
}


def save_backbone(folder, model_type, head="AutoModel", **changes):
    torch.manual_seed(0)
    settings = _SHAPE | {"vocab_size": VOCAB_SIZE} | _SETTINGS[model_type] | changes
    model = getattr(transformers, head).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(*_mean_and_spread(model_type, name.replace("LayerNorm.weight", "norm"), weight))
    model.save_pretrained(folder)
    if model_type == "gemma3_text":  # transformers halves the window as it reads it, so it is stated only now
        write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | {"sliding_window": 12})
    {"bert": _wordpiece, "xlm-roberta": _unigram}.get(model_type, _with_an_end)().save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, pooling, *, dense=(), normalize=False, prompts=None, **transformer):
    """`pooling` is that module's settings. Each of `dense` is a width, an activation and whether there is a bias."""
    save_backbone(folder, model_type)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **pooling})
    modules, width = ["", "1_Pooling"], 64
    for outputs, activation, has_bias in dense:
        modules.append(name := f"{len(modules)}_Dense")
        sizes = {"in_features": width, "out_features": outputs, "bias": has_bias}
        write_json(folder / name / "config.json", sizes | {"activation_function": f"torch.nn.{activation}"})
        save_file(
            torch.nn.ModuleDict({"linear": torch.nn.Linear(**sizes)}).state_dict(), folder / name / "model.safetensors"
        )
        width = outputs
    _write_modules(folder, [*modules, *[f"{len(modules)}_Normalize"] * normalize])
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LONGEST} | transformer)
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})
    return folder


def save_reranker(folder, model_type):
    """An encoder has a classifier. A decoder's score is the logit of one token, less that of another."""
    if model_type != "qwen3":
        return save_backbone(folder, model_type, "AutoModelForSequenceClassification", num_labels=1)
    save_backbone(folder, model_type, "AutoModelForCausalLM")
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": 40, "false_token_id": 50})
    _write_modules(folder, ["", "1_LogitScore"])
    general = {"prompts": {"query": "Judge it."}, "default_prompt_name": "query", "model_type": "CrossEncoder"}
    write_json(folder / "config_sentence_transformers.json", general)
    logits = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": logits, "message": logits | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    write_json(folder / "sentence_bert_config.json", transformer)
    return folder


def write_json(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))


def reference_states(folder, texts, **options):
    """Each text's final states. The texts run one by one."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        ids = (tokenizer(text, return_tensors="pt", **options).input_ids for text in texts)
        return [model(each).last_hidden_state[0].numpy() for each in ids]


def through_dense(folder, vectors):
    for module in sorted(folder.glob("*_Dense")):
        weights = load_file(module / "model.safetensors")
        vectors = torch.nn.functional.linear(
            torch.tensor(vectors), weights["linear.weight"], weights.get("linear.bias")
        )
        vectors = (vectors.tanh() if "Tanh" in (module / "config.json").read_text() else vectors).numpy()
    return vectors


def reference_scores(folder, query, documents, **options):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    with torch.no_grad():
        if not (folder / "modules.json").exists():
            model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
            pairs = (
                tokenizer([query], [each], return_tensors="pt", return_token_type_ids=True, **options)
                for each in documents
            )
            return np.array([model(**pair).logits.item() for pair in pairs])
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        prompts = (
            f"<|turn|>system: Judge it.\n<|turn|>query: {query}\n<|turn|>document: {each}\n<|turn|>answer"
            for each in documents
        )
        logits = [
            model(tokenizer(each, add_special_tokens=False, return_tensors="pt").input_ids).logits[0, -1]
            for each in prompts
        ]
        return np.array([each[40] - each[50] for each in logits])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _write_modules(folder, paths):
    kinds = [f"sentence_transformers.models.{path.partition('_')[2] or 'Transformer'}" for path in paths]
    kinds = [kind.replace("models.LogitScore", "cross_encoder.modules.logit_score.LogitScore") for kind in kinds]
    entries = enumerate(zip(paths, kinds, strict=True))
    write_json(folder / "modules.json", [{"idx": n, "name": str(n), "path": p, "type": t} for n, (p, t) in entries])


def _common_words(text):
    return [word for word, _ in Counter(re.findall("[a-z]{2,}", text)).most_common(150)]


def _wordpiece():
    letters = sorted(set(PASSAGE.lower()) - set(" \n"))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    pieces += _common_words(PASSAGE.lower())
    return transformers.BertTokenizer(vocab={piece: token for token, piece in enumerate(pieces)})


def _unigram():
    pieces = ["\u2581", *sorted(set(PASSAGE) - set(" \n")), *(f"\u2581{word}" for word in _common_words(PASSAGE))]
    scored = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + [
        (x, -5 - n / 50) for n, x in enumerate(pieces)
    ]
    pipeline = tokenizers.Tokenizer(models.Unigram(scored, unk_id=3))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    pipeline.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, **special)


def _with_an_end():
    """As in Qwen3-Embedding, the tokenizer adds the token whose state is pooled."""
    pipeline = _tokenizer().backend_tokenizer
    pipeline.post_processor = processors.TemplateProcessing("$A <|stop|>", special_tokens=[("<|stop|>", END)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token="<|stop|>", pad_token="<|start|>")
