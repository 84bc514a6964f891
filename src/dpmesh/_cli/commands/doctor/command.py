"""Chooses the checks that apply, and prints what they find."""

import os
from argparse import Namespace
from collections.abc import Iterator

from dpmesh._cli import access, tables
from dpmesh._cli.commands.doctor import host, mesh, sharing
from dpmesh._cli.commands.doctor.finding import Finding
from dpmesh._errors import MeshError, StartError, one_line
from dpmesh._net.address import DEFAULT_SCHEDULER, Address
from dpmesh.client._control import Control
from dpmesh.v1.fleet_pb2 import ReplicaStatus
from dpmesh.v1.monitor_pb2 import Overview


async def doctor(args: Namespace) -> None:
    about_mesh, replicas = await _check_mesh(args)
    answers = any(finding[:2] == ("scheduler", "ok") for finding in about_mesh)
    all_sim = {replica.info.engine for replica in replicas} == {"sim"}
    engine = args.engine or ("sim" if all_sim else "vllm")
    findings = list(_check_engine(idle=not answers)) if engine == "vllm" else []
    findings.append(host.file_limit())
    if not answers and engine != "none" and (args.listen or not _names_a_mesh(args)):
        wanted = {
            "--listen": args.listen or args.scheduler,
            "--port": Address(args.host, args.port),
            "--grpc-port": Address(args.host, args.grpc_port),
        }
        findings += host.ports(wanted)
    findings += about_mesh
    _show(findings, args.output)
    if failed := dict.fromkeys(finding.check for finding in findings if finding.result == "fail"):
        raise StartError(f"these checks failed: {', '.join(failed)}")


def _names_a_mesh(args: Namespace) -> bool:
    return str(args.scheduler) != DEFAULT_SCHEDULER


def _check_engine(*, idle: bool) -> Iterator[Finding]:
    yield host.vllm()
    yield (gpus := host.gpu(os.environ))
    if gpus.result == "ok":
        yield from host.driver(os.environ, should_be_idle=idle)
    yield host.shared_memory()


async def _check_mesh(args: Namespace) -> tuple[list[Finding], list[ReplicaStatus]]:
    try:
        credentials = access.credentials(args)
    except StartError as unusable:
        fix = "give a token as one line of text, and TLS files in PEM format, where this user can read them"
        return [Finding("token", "fail", str(unusable), fix)], []
    error, overview = None, Overview()
    async with Control(str(args.scheduler), credentials) as control:
        try:
            overview = await control.overview()
        except MeshError as said:
            error = said
    expected = not args.listen and (_names_a_mesh(args) or args.engine == "none")
    findings = [
        mesh.token(credentials, args.token_file, error),
        mesh.scheduler(str(args.scheduler), error, expected=expected),
    ]
    replicas = [activity.status for activity in overview.replicas]
    if not error:
        findings += [*await mesh.replicas(replicas, credentials), *mesh.fleet_health(overview)]
        findings += sharing.kv_sharing(replicas)
    return findings, replicas


def _show(findings: list[Finding], output: str) -> None:
    if output == "json":
        return tables.show_json([finding._asdict() for finding in findings])
    width = max(len(finding.check) for finding in findings) + 2
    for check, result, detail, fix in findings:
        print(f"{result.upper() if fix else result:6}{check:{width}}{one_line(detail)}")
        if fix:
            print(f"{'':6}{'':{width}}fix: {one_line(fix)}")
