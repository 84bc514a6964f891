"""Holds what client and replica must agree on about a request: its size and its id."""

import random

from dpmesh._errors import invalid
from dpmesh._limits import MAX_SEQUENCES
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.lease_pb2 import Demand

BYTES_PER_TOKEN = 4
MAX_MESSAGES = 100_000
QUARANTINE_S = 3600.0

_random = random.SystemRandom()  # a user's random.seed() must not make two processes mint the same ids


def new_id() -> int:
    return _random.getrandbits(64) or 1


def new_request_id() -> str:
    return _random.randbytes(16).hex()


def check_sequences(sequences: int) -> int:
    if sequences > MAX_SEQUENCES:
        raise invalid(f"prompts times n is over the limit of {MAX_SEQUENCES} sequences")
    return sequences


def estimate_tokens(text_bytes: int) -> int:
    return -(-text_bytes // BYTES_PER_TOKEN)


def generate_demand(request: GenerateRequest) -> Demand:
    """Checks and sizes a typed request. It leaves out the prefix hashes, which only the scheduler needs."""
    if not (request.text or request.token_ids.ids or request.chat.messages):
        raise invalid("the prompt is empty: give text, token_ids or chat")
    if request.sampling.HasField("n") and request.sampling.n == 0:
        raise invalid("n must be at least 1")
    if len(request.chat.messages) > MAX_MESSAGES:
        raise invalid(f"the chat is over the limit of {MAX_MESSAGES} messages")
    text_bytes = len(request.text.encode()) + request.chat.ByteSize()
    return Demand(
        prompt_tokens=len(request.token_ids.ids) + estimate_tokens(text_bytes),
        sequences=check_sequences(request.sampling.n or 1),
        max_output_tokens=request.sampling.max_tokens,
    )
