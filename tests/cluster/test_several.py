"""`serve --replicas` with several models, on a Ray instance of its own."""

import pytest

from runtime_core import LLM
from runtime_core.testing import write_tiny_model
from tests.cluster.support import NO_RAY
from tests.support.servers import in_a_process
from tests.support.sweeps import EVERYTHING

pytest.importorskip("ray.serve", reason=NO_RAY)


@pytest.mark.skipif(not EVERYTHING, reason="starts Ray once more, so it is left to the full sweep")
def test_every_replica_loads_the_model_that_is_asked_for(site):
    sources = {"tiny": site.model, "other": write_tiny_model(site.folder / "other.gguf", seed=1)}
    body = {"prompt": "abc", "max_tokens": 8, "ignore_eos": True}
    flags = ["--replicas", 2, "--device", "numpy", "--models-max", 1]
    with in_a_process(*sources.values(), *flags, env=site.env) as server:
        assert [model["id"] for model in server.ask("/v1/models").json()["data"]] == list(sources)
        for name, path in sources.items():
            with LLM(path, device="numpy") as llm:
                expected = llm.generate(**body).text
            assert [server.ask("/completion", body | {"model": name}).json()["content"] for _ in range(2)] == [
                expected
            ] * 2
        assert server.ask("/stats?model=other").json()["steps"]["count"] == 16
        assert 'finish_reason="length",model="other",replica=' in server.ask("/metrics").text
        assert [server.ask(*each).status for each in (["/completion", body | {"model": "x"}], ["/stats?model=x"])] == [
            404
        ] * 2
        streamed = server.ask(
            "/api/generate", {"model": "other", "prompt": "abc", "raw": True, "options": {"num_predict": 2}}
        )
        assert '"done": true' in streamed.text.splitlines()[-1]
    assert server.process.returncode == 0
