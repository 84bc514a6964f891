"""The token, the TLS files and callers' keys, from flags, files and the environment."""

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dpmesh._config.mesh import KEY_VARIABLES
from dpmesh._errors import UsageError
from dpmesh._net.credentials import Credentials, check_secret, default_tls, default_token, read_text
from dpmesh._net.gate import Gate, digest
from dpmesh.client._control import Control
from dpmesh.v1.operations_pb2 import ApiKey

if TYPE_CHECKING:
    from dpmesh.client._client import Client

DEFAULT_MAX_REQUESTS = 10_000
MAX_KEYS = 20_000
_OPTIONS = ("tenant", "priority", "max-requests")


def credentials(args: Namespace) -> Credentials:
    if key := getattr(args, "caller_key", None):
        token: str | None = key
    elif args.token_file:
        token = read_text(args.token_file).strip()
        check_secret(token, f"the token in {args.token_file}")
    else:
        token = default_token(str(getattr(args, "scheduler", None) or getattr(args, "join", None)))
    tls = default_tls(
        ca=args.tls_ca, cert=args.tls_cert, key=args.tls_key, name=args.tls_name, mutual=args.tls_mutual
    )
    if tls and args.serves and not tls.cert:
        raise UsageError("a server needs --tls-cert and --tls-key in order to use TLS")
    return Credentials(token, tls)


def control(args: Namespace) -> Control:
    """A client for a command that generates nothing, which is quicker to import than `client`."""
    return Control(str(args.scheduler), credentials(args))


def client(args: Namespace) -> "Client":
    from dpmesh.client._client import Client

    return Client._with(str(args.scheduler), credentials(args))


def key_lines(given: Sequence[str], file: str | None) -> dict[str, str]:
    """Each key from the flags, the environment and the file, as it was written and by where that was."""
    lines = {f"--api-key number {number}": line for number, line in enumerate(given, 1)}
    sources = {name: os.environ.get(name, "") for name in KEY_VARIABLES}
    if file:
        sources[file] = read_text(file)
    for source, text in sources.items():
        found = {
            f"{source}, line {number}": line
            for number, line in enumerate(text.splitlines(), 1)
            if line.strip(" \t,;") and not line.lstrip().startswith("#")
        }
        if not found and source == file:
            raise UsageError(f"{source} holds no key")
        lines |= found
    if len(lines) > MAX_KEYS:
        raise UsageError(f"there are {len(lines)} API keys; the limit is {MAX_KEYS}")
    return lines


def gate(args: Namespace, given: Credentials) -> Gate:
    keys: dict[bytes, ApiKey] = {}
    for where, line in key_lines(args.api_key, args.api_key_file).items():
        key = _parse_key(line, where)
        if given.token and key.digest == digest(given.token):
            raise UsageError(f"{where}: an API key must differ from the mesh token")
        if keys.setdefault(key.digest, key) != key:
            raise UsageError(f"{where}: this key was given before, with other options")
    return Gate(given, keys.values())


def _parse_key(line: str, where: str) -> ApiKey:
    """No message quotes the line, since any word of it could be a key."""
    secret, *words = line.replace(",", " ").replace(";", " ").split() or [""]
    check_secret(secret, f"{where}: the key")
    if secret.lower().startswith(tuple(f"{name}=" for name in _OPTIONS)):
        raise UsageError(f"{where}: the key must come first")
    pairs = [word.partition("=") for word in words]
    options = {name.lower().replace("_", "-"): value for name, _, value in pairs}
    if not options.keys() <= set(_OPTIONS) or not all(options.values()):
        raise UsageError(f"{where}: after the key, write only tenant=NAME, priority=batch and max-requests=N")
    priority = options.get("priority", "interactive").lower()
    limit = options.get("max-requests", str(DEFAULT_MAX_REQUESTS))
    tenant = options.get("tenant", f"key-{digest(secret).hex()[:8]}")
    if priority not in ("interactive", "batch"):
        raise UsageError(f"{where}: priority must be interactive or batch")
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10 and int(limit)):
        raise UsageError(f"{where}: max-requests must be a whole number from 1 to 999999999")
    if len(tenant) > 256 or not tenant.isprintable():
        raise UsageError(f"{where}: a tenant's name must be at most 256 printable characters")
    return ApiKey(
        digest=digest(secret), tenant=tenant, batch_only=priority == "batch", max_requests=int(limit)
    )
