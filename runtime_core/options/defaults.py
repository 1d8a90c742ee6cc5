"""The defaults that the command line shares with `LLM`, `inspect` and the server."""

MAX_STEP_TOKENS = 512
MAX_SEQUENCES = 64

HOST = "127.0.0.1"
PORT = 8080
MAX_QUEUE = 256
MAX_BODY_BYTES = 8 * 2**20
STALL_SECONDS = 300
DRAIN_SECONDS = 30
REPLICAS = 1
