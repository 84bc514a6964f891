"""Runs the chaos in network, mount and PID namespaces of its own, so that it can touch nothing else."""

import os
import sys

as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
namespaces = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
init = ["sh", "-c", '"$@"; exit $?', "sh"]  # the shell reaps orphans, as process 1 must
os.environ["PATH"] += ":/usr/sbin:/sbin"
words = ["bench.chaos.handover"] if sys.argv[1:] == ["handover"] else ["bench.chaos.run", *sys.argv[1:]]
os.execvp("unshare", ["unshare", *as_root, *namespaces, *init, sys.executable, "-m", *words])
