"""Runs the acceptance checks, and prints a report that is fit to paste into a bug."""

import os
import platform
import shutil
import sys
import time
from argparse import Namespace
from collections import Counter
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import psutil

from dpmesh._cli import tables
from dpmesh._cli.commands.doctor import host
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.setting import flag_name, settings_of
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import StartError, UsageError, one_line
from dpmesh._process.log import log_folder
from dpmesh._simulator import profile
from dpmesh._verify import driver
from dpmesh._verify.redaction import Redaction
from dpmesh._verify.run import Verification

# The private mesh has its own ports and its own token, and a fixed count of replicas that are all alike.
_UNUSED = (
    *("listen", "advertise", "state_dir", "record_trace", "min_replicas", "max_replicas", "scale_down_after"),
    *("role", "api_key", "api_key_file", "insecure", "token_file", *settings_of(ShimSettings)),
    *("tls_ca", "tls_cert", "tls_key", "tls_name", "tls_mutual"),
)


async def verify(args: Namespace) -> None:
    began, config = time.monotonic(), _config(args)
    logs, spec = log_folder(config.log_dir), config.models[0].spec

    def say(text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        print(f"[{minutes}:{seconds:02}] {one_line(text)}", file=sys.stderr, flush=True)

    say(f"Logs are in {logs}")
    about_host = _host(spec.engine)  # now, since a GPU may be lost in the run
    verification = Verification(replace(config, log_dir=str(logs)), logs, say)
    checks, redaction = await verification.run(args.ready_timeout), Redaction(spec.flags, os.environ)
    report: dict[str, Any] = {
        "passed": all(check.result == "pass" for check in checks),
        "model": redaction.clean(spec.model),
        "flags": redaction.flags,
        "host": about_host,
        "checks": [asdict(replace(each, detail=redaction.clean(one_line(each.detail)))) for each in checks],
        "profile": verification.profile and {"version": profile.VERSION, **asdict(verification.profile)},
    }
    if args.output == "json":
        tables.show_json(report)
    else:
        _show(report)
    if not report["passed"]:
        outcomes = {"fail": "failed", "skip": "could not run"}
        names = {said: [each.check for each in checks if each.result == r] for r, said in outcomes.items()}
        found = "; ".join(f"{', '.join(names[said])} {said}" for said in names if names[said])
        raise StartError(f"not verified: {found} (the logs are in {logs})")
    if not config.log_dir:
        shutil.rmtree(logs, ignore_errors=True)
    print("Verified: every check passed.", file=sys.stderr if args.output == "json" else sys.stdout)


def _config(args: Namespace) -> MeshConfig:
    if args.join:
        raise UsageError("verify starts a mesh of its own, so it cannot take --join")
    values = dict(vars(args))
    for key in _UNUSED:
        if values[key] != (default := args.parser.get_default(key)):
            print(f"{flag_name(key)} has no effect on the private mesh of verify.", file=sys.stderr)
            values[key] = default
    return MeshConfig.read(values, shim=ShimSettings(port=0, grpc_port=0), listen=None, drain_timeout_s=0)


def _host(engine: str) -> dict[str, object]:
    gpus = Counter(gpu.name for gpu in driver.survey().values())
    return {
        "dpmesh": version("dpmesh"),
        "engine": host.vllm().detail if engine == "vllm" else engine,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpus": ", ".join(f"{count} x {name}" for name, count in gpus.items()),
        "driver": driver.version(),
    }


def _show(report: dict[str, Any]) -> None:
    print(one_line(" ".join(["dpctl verify", report["model"], *report["flags"]])))
    print(", ".join(f"{name}: {value}" for name, value in report["host"].items() if value), end="\n\n")
    for each in report["checks"]:
        result = each["result"] if each["result"] == "pass" else each["result"].upper()
        print(f"{result:6}{each['check']:10}{each['detail']}")
    if report["profile"]:
        flags = [_as_flag(key, value) for key, value in report["profile"].items() if key != "version"]
        print("\nThis engine, for `dpctl simulate`:", *flags)
    print(flush=True)


def _as_flag(key: str, value: float) -> str:
    if isinstance(value, bool):
        return flag_name(key if value else f"no_{key}")
    return f"{flag_name(key)} {value:.12g}"
