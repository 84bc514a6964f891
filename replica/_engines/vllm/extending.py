"""Puts dpmesh's additions on top of whichever scheduler and worker extension vLLM would have used.

vLLM's processes import both by name. A name in this module spells out its bases, and makes the class.
"""

from functools import cache
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.scheduler import Scheduler

from dpmesh.replica._engines.vllm.continuing import resuming
from dpmesh.replica._engines.vllm.kv.fetching import FetchesKv
from dpmesh.replica._engines.vllm.kv.following import FollowsBlocks
from dpmesh.replica._engines.vllm.kv.salting import SaltsHashes
from dpmesh.replica._engines.vllm.progress import ReportsProgress

_AND = "+"


def extend(config: Any) -> tuple[bool, bool]:
    """Changes the config. Returns whether the scheduler has the additions, and whether it may resume."""
    own = config.scheduler_config.get_scheduler_cls()
    if not issubclass(own, Scheduler):
        return False, False
    resumes = resuming.fits(own)
    additions: list[type] = [SaltsHashes, FetchesKv] if config.kv_transfer_config else []
    additions += [FollowsBlocks, ReportsProgress, *[resuming.ResumesSequences] * resumes]
    config.scheduler_config.scheduler_cls = _name_of(*map(_path, (*additions, own)))
    if resumes and resuming.has_old_runner(config):
        parallel = config.parallel_config
        paths = filter(None, (_path(resuming.OldRunnerExtension), parallel.worker_extension_cls))
        parallel.worker_extension_cls = _name_of(*paths)
    return True, resumes


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _name_of(*paths: str) -> str:
    return f"{__name__}.{_AND}{_AND.join(paths).replace('.', '/')}"


@cache
def __getattr__(name: str) -> type:
    if not name.startswith(_AND):
        raise AttributeError(name)
    bases = tuple(map(resolve_obj_by_qualname, name.replace("/", ".").split(_AND)[1:]))
    return type(bases[-1].__name__, bases, {"__module__": __name__, "__qualname__": name})
