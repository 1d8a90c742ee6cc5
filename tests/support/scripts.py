"""Makes a model say a given text, as far as its grammar allows; beyond that it ends if it may, or samples."""

from runtime_core.engine.generation import Generation

_SAMPLE = Generation._sample  # so that a later script replaces an earlier one


def follow(monkeypatch, llm, text):
    """`text` may be a function of the prompt. Requests must sample, since a greedy token is chosen on the device."""
    scripts = {}

    def scripted(self, logits):
        prompt, made = self.tokens[: self.request.prompt_tokens], self.tokens[self.request.prompt_tokens :]
        if self not in scripts:
            scripts[self] = llm.tokenize(text(llm.tokenizer.decode(prompt)) if callable(text) else text)
        script, logits = scripts[self], logits.copy()
        if script[: len(made)] == made and len(made) < len(script):
            logits[script[len(made)]] += 2000
        logits[min(llm.tokenizer.end_tokens)] += 1000
        return _SAMPLE(self, logits)

    monkeypatch.setattr(Generation, "_sample", scripted)
