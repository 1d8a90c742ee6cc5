"""The defaults that the command line shares with `LLM`, `inspect` and the server."""


class Default(int):
    """A default that can be told from the same number given by the user, so that a model can have another."""


MAX_STEP_TOKENS: int = Default(512)
MAX_STEP_TOKENS_WITH_EXPERTS = 2048  # on a CPU
MAX_SEQUENCES = 64

HOST = "127.0.0.1"
PORT = 8080
MAX_QUEUE = 256
MAX_BODY_BYTES = 8 * 2**20
STALL_SECONDS = 300
DRAIN_SECONDS = 30
MODELS_MAX = 4
REPLICAS = 1
