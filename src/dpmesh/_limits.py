"""The limits on requests and on scaling, on which all parts of a mesh agree."""

MAX_SEQUENCES = 16_384
MAX_PREFIX_HASHES = 2048
MAX_MODEL_NAME_CHARS = 1024
MAX_REPLICAS = 1024  # of one model
MAX_REPLICAS_PER_HOST = 256
MAX_KV_SHARE_GIB = 16_384  # for one replica
MAX_SCHEDULERS = 8  # in one list of addresses
MAX_TRACE_BYTES = 128 << 20
MAX_TRACE_REQUESTS = 1_000_000
MISSING_LIMIT_S = 15.0  # for which requests wait for a part of the fleet that vanished without a word
STALL_TIMEOUT_S = 25.0
SCALE_DOWN_AFTER_S = 300.0
READY_TIMEOUT_S = 1800.0
MAX_WAIT_S = 86_400  # for any of the last three
