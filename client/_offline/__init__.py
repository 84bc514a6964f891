"""vLLM's `LLM` class, with a replica on each GPU."""

import os

# With gRPC's fork handlers on, the children of a multiprocessing pool crash while an LLM is open.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
