"""The defaults of `LLM`'s options that the command line and `inspect` need too."""

MAX_STEP_TOKENS = 512
MAX_SEQUENCES = 64
