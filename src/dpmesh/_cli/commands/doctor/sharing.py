"""Checks how replicas share their KV: who else can reach it, which cannot take part, and the roles."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dpmesh._cli.commands.doctor.finding import Finding
from dpmesh._net.address import is_exposed
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaStatus


def kv_sharing(found: Sequence[ReplicaStatus]) -> Iterator[Finding]:
    """It finds nothing in a fleet that does not share. Only replicas that have loaded say whether they do."""
    loaded = [each.info for each in found if each.info.capacity.max_num_seqs]
    if exposed := [info for info in loaded if is_exposed(info.capacity.kv_address)]:
        where = f"{len(exposed)} replica(s) offer KV beyond loopback, as at {exposed[0].capacity.kv_address}"
        fix = "let only the replicas' hosts reach those ports, with a firewall or a private network"
        yield Finding("kv-ports", "warn", f"{where}, and neither the token nor TLS covers that", fix)
    models: defaultdict[str, list[ReplicaInfo]] = defaultdict(list)
    for info in loaded:
        models[info.models[0]].append(info)
    for model, infos in models.items():
        formats = {info.capacity.kv_format if info.capacity.kv_address else None: info.id for info in infos}
        if len(formats) > 1:
            one, other = list(formats.values())[:2]
            why = f"{formats[None]} shares none" if None in formats else f"{one} and {other} differ in format"
            fix = "give them all --kv-share, the same vLLM and the same flags"
            yield Finding("kv-format", "warn", f"replicas of {model} cannot all share their KV: {why}", fix)
        roles = {info.role for info in infos}
        if roles == {ROLE_PREFILL} or (ROLE_DECODE in roles and ROLE_PREFILL not in roles):
            lacking = "decode" if ROLE_PREFILL in roles else "prefill"
            detail = f"no replica of {model} has the role {lacking}, so each both prefills and decodes"
            fix = "start the other role with `dpctl up MODEL --join HOST:PORT --role ROLE`, or drop --role"
            yield Finding("roles", "warn", detail, fix)
