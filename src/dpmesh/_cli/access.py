"""The token, the TLS files and callers' keys, from flags, files and the environment."""

from argparse import Namespace
from typing import TYPE_CHECKING

from dpmesh._errors import UsageError
from dpmesh._net.credentials import Credentials, check_secret, default_tls, default_token, read_text
from dpmesh._net.keys import KeyFile, reloading_keys
from dpmesh._net.reloading import Reloading
from dpmesh.client._control import Control

if TYPE_CHECKING:
    from dpmesh.client._client import Client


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


def keys(args: Namespace, given: Credentials) -> Reloading[KeyFile]:
    return reloading_keys(args.api_key, args.api_key_file, given.token)
