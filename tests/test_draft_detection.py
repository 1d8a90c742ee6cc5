"""`inspect` tells a draft's strategy from its headers, even where it cannot run."""

import pytest

from runtime_core import LLM, ModelError, UnsupportedError, inspect
from tests.support.tiny import edit_json


@pytest.mark.parametrize(
    ("changes", "strategy"),
    [
        ({}, "model"),
        ({"mtp_num_hidden_layers": 1}, "model"),  # stated, and stripped
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ({"draft_vocab_size": 32, "num_hidden_layers": 1}, "eagle3"),
        ({"architectures": ["DFlash2DraftModel"], "model_type": "qwen3"}, "dflash"),
        ({"speculators_model_type": "dflash", "draft_vocab_size": 32, "num_hidden_layers": 1}, "dflash"),
    ],
    ids=str,
)
def test_a_folder(changes, strategy, tiny_copy):
    edit_json(tiny_copy / "config.json", **changes)
    assert inspect(tiny_copy)["draft_strategy"] == strategy


def test_the_strategy_can_be_overridden(tiny, tiny_copy):
    edit_json(tiny_copy / "config.json", architectures=["NotReallyEagle3"])
    with LLM(tiny, draft=tiny_copy, draft_strategy="model", device="numpy") as llm:
        assert llm.draft_strategy == "model"


@pytest.mark.parametrize(
    ("markers", "strategy"),
    [
        ("", "model"),
        ('<eagle3_mode value="False" />', "model"),
        ('<eagle3_mode value="True" />', "eagle3"),
        ('<eagle3_mode value="1"/><dflash_mode value="true"/>', "dflash"),
    ],
)
def test_an_export_goes_by_the_models_own_markers(markers, strategy, tiny, tmp_path):
    layer = '<layer><rt_info><dflash_mode value="True" /></rt_info></layer>'
    text = f"<net>not even XML<layers>{layer}</layers><edges></edges><rt_info>{markers}</rt_info></net>\n"
    (path := tmp_path / "openvino_model.xml").write_text(text)
    assert inspect(tmp_path)["draft_strategy"] == inspect(path)["draft_strategy"] == strategy
    path.write_text(text[:-20])
    with pytest.raises(ModelError, match="is damaged"):
        inspect(tmp_path)
    (head := tmp_path / "openvino_mtp_model.xml").touch()
    assert inspect(tmp_path)["draft_strategy"] == inspect(head)["draft_strategy"] == "mtp"
    with pytest.raises(UnsupportedError, match="an MTP head in OpenVINO IR"):
        LLM(tiny, draft=tmp_path)
