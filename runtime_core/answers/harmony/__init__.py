"""Harmony, the format of gpt-oss, in which an answer is a series of messages.

A message is `<|start|>assistant<|channel|>CHANNEL<|message|>TEXT<|end|>`, and the prompt has written the first role.
The channel `analysis` is thinking, `final` is the answer, and `commentary` is text before a call. A call has
`to=functions.NAME` before or after its channel. The last message closes with an end token in place of `<|end|>`.
"""

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
ASSISTANT = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final"))
