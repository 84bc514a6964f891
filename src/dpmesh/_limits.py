"""Sets the limits on a request, on which client, scheduler and replica agree."""

MAX_SEQUENCES = 16_384
MAX_PREFIX_HASHES = 2048
MAX_MODEL_NAME_CHARS = 1024
