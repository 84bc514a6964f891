"""Checks that this host can run a mesh. None imports vLLM or torch, or starts CUDA."""

import re
import resource
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pynvml

from dpmesh._cli.commands.doctor.finding import Finding
from dpmesh._errors import StartError
from dpmesh._net.address import Address, listening_socket
from dpmesh._net.keys import DEFAULT_MAX_REQUESTS
from dpmesh._supervisor.local import gpus

VLLM_FROM, VLLM_BELOW = (0, 32), (0, 36)
SHARED_MEMORY = Path("/dev/shm")
_WORKER_QUEUE_BYTES = 240 << 20  # each ring buffer between vLLM's processes
_AMPLE_SHARED_BYTES = 1 << 30
_FEW_FILES = 1024
_BUSY_SHARE = 0.1  # vLLM asks for about nine tenths of a GPU's memory
_MAKE_ROOM = "stop what `nvidia-smi` shows there, omit it from --gpus, or lower --gpu-memory-utilization"
_NO_MODEL_HERE = "if this host runs no model, pass --engine none"


def _build_fact(package: str, file: str, pattern: str) -> str | None:
    """Reads a fact from a file that the package's build wrote, since importing it would take seconds."""
    spec = find_spec(package)
    with suppress(OSError):
        text = Path(spec.origin).with_name(file).read_text() if spec and spec.origin else ""
        if found := re.search(pattern, text):
            return found[1]
    return None


def vllm() -> Finding:
    wanted = "vllm>={}.{},<{}.{}".format(*VLLM_FROM, *VLLM_BELOW)
    install = f"run `pip install '{wanted}'` in dpctl's environment"
    if find_spec("vllm") is None:
        return Finding("vllm", "fail", "vLLM is not installed", f"{install}; {_NO_MODEL_HERE}")
    version = _build_fact("vllm", "_version.py", r"__version__ = .*'(\d+\.\d+.*)'")
    if version is None:
        return Finding("vllm", "warn", "this build of vLLM states no version", install)
    if not VLLM_FROM <= tuple(map(int, re.findall(r"\d+", version)[:2])) < VLLM_BELOW:
        return Finding("vllm", "fail", f"vLLM {version} is not supported", install)
    return Finding("vllm", "ok", f"vLLM {version}")


def gpu(environ: Mapping[str, str]) -> Finding:
    try:
        installed, chosen = gpus.installed(), gpus.choose(None, environ)
    except StartError as error:
        return Finding("gpus", "fail", str(error), "run `nvidia-smi`; if it fails too, reboot")
    if not installed:
        return _without_gpus()
    known = [*installed, *installed.values()]
    unknown = [name for name in chosen if not _is_one_of(name, known)]
    if unknown or not chosen:
        problem = f"names {unknown[0]}, which this host lacks" if unknown else "hides every GPU"
        fix = f"unset it, or choose from {','.join(installed)}"
        return Finding("gpus", "fail", f"{gpus.VISIBLE} {problem}", fix)
    return Finding("gpus", "ok", f"{len(chosen)} usable of {len(installed)}")


def _is_one_of(name: str, known: list[str]) -> bool:
    """CUDA takes the start of a UUID for the whole."""
    return name in known or (not name.isdigit() and any(whole.startswith(name) for whole in known))


def _without_gpus() -> Finding:
    spec = find_spec("vllm")
    site = Path(spec.origin).parents[1] if spec and spec.origin else None
    if site and any(re.search(r"[_+.]cpu", info.name) for info in site.glob("vllm*.dist-info")):
        return Finding("gpus", "ok", "none, and this vLLM is a CPU build")
    if _build_fact("torch", "version.py", r"\n(?:hip|xpu)\b.* = '(.+)'"):
        return Finding("gpus", "skip", "only NVIDIA's GPUs can be checked")
    fix = "check that `nvidia-smi` works (Docker needs --gpus all), or install a CPU build of vLLM"
    return Finding("gpus", "fail", "no NVIDIA GPU or driver was found", f"{fix}; {_NO_MODEL_HERE}")


def driver(environ: Mapping[str, str], *, should_be_idle: bool) -> Iterator[Finding]:
    """Checks the CUDA version and the free memory, on a host whose GPUs have passed `gpu`."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    try:
        yield _cuda(pynvml.nvmlSystemGetCudaDriverVersion())
        if should_be_idle:
            yield from _memory(gpus.choose(None, environ))
    finally:
        pynvml.nvmlShutdown()


def _cuda(offered: int) -> Finding:
    major, minor = offered // 1000, offered % 1000 // 10
    needed = _build_fact("torch", "version.py", r"\ncuda\b.* = '(\d+\.\d+)'")
    if needed and int(needed.partition(".")[0]) > major:  # within a major version, CUDA is compatible
        detail = f"it supports CUDA {major}.{minor}, and torch was built for {needed}"
        fix = (
            f"upgrade the driver, add NVIDIA's cuda-compat package, or install a vLLM built for CUDA {major}"
        )
        return Finding("driver", "warn", detail, fix)
    return Finding("driver", "ok", f"it supports CUDA {major}.{minor}")


def _memory(chosen: list[str]) -> Iterator[Finding]:
    for name in chosen:
        with suppress(pynvml.NVMLError):  # some do not tell, such as those that share the host's memory
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdigit()
                else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            if memory.total - memory.free > _BUSY_SHARE * memory.total:
                detail = f"GPU {name} has {memory.free / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
                yield Finding("gpu-memory", "warn", detail, _MAKE_ROOM)


def shared_memory() -> Finding:
    fix = "give it 1 GiB or more: `docker run --shm-size`, or in Kubernetes an emptyDir with medium: Memory"
    if not SHARED_MEMORY.is_dir():
        return Finding("shared-memory", "skip", f"this system has no {SHARED_MEMORY}")
    free = shutil.disk_usage(SHARED_MEMORY).free
    detail = f"{free >> 20:,} MiB free in {SHARED_MEMORY}"
    if free >= _AMPLE_SHARED_BYTES:
        return Finding("shared-memory", "ok", detail)
    detail += f", and each queue between vLLM's workers takes {_WORKER_QUEUE_BYTES >> 20} MiB"
    return Finding("shared-memory", "fail" if free < _WORKER_QUEUE_BYTES else "warn", detail, fix)


def file_limit() -> Finding:
    """Servers raise their own limit to the hard one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard == resource.RLIM_INFINITY:
        return Finding("file-limit", "ok", "no limit on open files")
    detail = f"a process may open {hard:,} files"
    if hard > DEFAULT_MAX_REQUESTS:
        return Finding("file-limit", "ok", detail)
    fix = "raise the hard limit: LimitNOFILE=65536 in systemd, or `docker run --ulimit nofile=65536`"
    detail += ", and each open HTTP request takes one"
    return Finding("file-limit", "fail" if hard <= _FEW_FILES else "warn", detail, fix)


def ports(wanted: Mapping[str, Address]) -> Iterator[Finding]:
    """`wanted` has each address by the flag that sets it."""
    taken = []
    for flag, address in wanted.items():
        try:
            listening_socket(address).close()
        except StartError as error:
            holder = _holder(address.port)
            fix = f"give `dpctl up` another {flag}" + (f", or stop {holder}" if holder else "")
            taken.append(Finding("ports", "fail", str(error), fix))
    yield from taken or [Finding("ports", "ok", f"{', '.join(map(str, wanted.values()))} are free")]


def _holder(port: int) -> str | None:
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.pid and connection.laddr[1:] == (port,):
                return f"{psutil.Process(connection.pid).name()} (process {connection.pid})"
    return None
