"""Makes each mesh's second replica unsound: its tokens are wrong, and it leaves shared memory behind."""

import mmap
import os
import sys

if any(word.startswith("--replica-id=") and word.endswith("-1") for word in sys.orig_argv):
    os.environ["TIMED_FIRST_WORD"] = "1001"  # the next likeliest token
    with open(os.environ["FAULTY_FILE"], "w+b") as file:
        file.truncate(64 << 20)
        kept = mmap.mmap(file.fileno(), 0)
