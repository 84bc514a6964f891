"""The limits on a Demand, on which client, scheduler and replica agree."""

MAX_SEQUENCES = 16_384
MAX_PREFIX_HASHES = 2048
