"""Holds the contents of a process's TLS files, which each new connection takes as they then are."""

import ssl
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import grpc

from dpmesh._errors import UsageError
from dpmesh._net.credentials import Tls, server_context
from dpmesh._net.reloading import Reloading


class Pem(NamedTuple):
    """The authority, the certificate and its key, from one moment at which they fitted together."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None


def reloading_pem(tls: Tls) -> Reloading[Pem]:
    return Reloading(_paths(tls), partial(_read, tls))


_for_dialling = lru_cache(reloading_pem)


def current_pem(tls: Tls | None) -> Pem | None:
    """The same object until the files change."""
    if tls is None:
        return None
    _for_dialling(tls).refresh()
    return _for_dialling(tls).value


def _paths(tls: Tls) -> list[str]:
    return [path for path in (tls.ca, tls.cert, tls.key) if path]


def _read(tls: Tls) -> Pem:
    server_context(tls)  # gRPC would take anything, and fail each handshake
    try:
        return Pem(*(Path(path).read_bytes() if path else None for path in (tls.ca, tls.cert, tls.key)))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def grpc_server_credentials(pem: Reloading[Pem], *, mutual: bool) -> grpc.ServerCredentials:
    served = pem.value

    def configuration() -> grpc.ServerCertificateConfiguration:
        if not served.key or not served.cert:
            raise UsageError("a server needs --tls-cert and --tls-key in order to use TLS")
        return grpc.ssl_server_certificate_configuration([(served.key, served.cert)], served.ca)

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served
        if served is pem.value:
            return None
        served = pem.value
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, mutual)  # type: ignore[arg-type]


def reloading_https(tls: Tls, *, ciphers: str | None, optional_client: bool) -> Reloading[ssl.SSLContext]:
    """The first value serves for good: it hands each connection to the latest."""

    def load() -> ssl.SSLContext:
        context = server_context(tls)
        if optional_client:
            context.verify_mode = ssl.CERT_OPTIONAL
        try:
            if ciphers:
                context.set_ciphers(ciphers)
        except ssl.SSLError:
            raise UsageError(f"--ssl-ciphers {ciphers!r} names no cipher that OpenSSL has") from None
        return context

    contexts = Reloading(_paths(tls), load)
    contexts.value.sni_callback = lambda connection, *_: setattr(connection, "context", contexts.value)
    return contexts
