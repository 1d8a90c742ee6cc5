"""gpt-oss as it is published, with its experts in MXFP4."""

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.reference import load_reference
from tests.support.tiny import edit_json


def round_to_mxfp4(folder):
    """Give a saved model random MXFP4 experts. Returns it in transformers, with the values that that reads."""
    reference, tensors = load_reference(folder), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in reference.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            exponent = 127 + int(torch.log2(weight.detach().std() / 3).round())
            scales = torch.randint(exponent - 1, exponent + 2, (experts, outputs, inputs // 32), dtype=torch.uint8)
            blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return reference
