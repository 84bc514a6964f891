"""Finds what a process shows to the rest of the mesh: a token, and its TLS files."""

import os
import re
import ssl
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dpmesh._errors import UsageError

TOKEN_VARIABLE = "DPCTL_TOKEN"
_SECRET = re.compile(r"[\x21-\x7e]{1,1024}")


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. `ca` verifies the other side; `cert` and `key` identify this one.

    `name` is the name to expect in servers' certificates, in place of the address dialled. With `mutual`,
    a server takes only clients whose certificates `ca` has signed.
    """

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    name: str | None = None
    mutual: bool = False

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise UsageError("TLS needs a certificate and its key together: --tls-cert and --tls-key")
        if self.mutual and not self.ca:
            raise UsageError("mutual TLS needs --tls-ca, to verify clients with")
        server_context(self)


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED if tls.mutual else ssl.CERT_NONE
    files = tls.ca
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
        if tls.cert:
            files = f"{tls.cert} with {tls.key}"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise UsageError(f"cannot use {files} for TLS: {error.strerror}") from error
    return context


@dataclass(frozen=True)
class Credentials:
    """The token that a process sends with each call, and the TLS files that it connects with."""

    token: str | None = field(default=None, repr=False)  # the mesh token, or a caller's key
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_secret(self.token, "the token")

    def environment(self) -> dict[str, str]:
        """How a child gets them. A command line would show the token to every user of the machine."""
        tls = {_tls_variable(name): str(value or "") for name, value in asdict(self.tls or Tls()).items()}
        return {TOKEN_VARIABLE: self.token or "", **tls}


def check_secret(secret: str, what: str) -> None:
    if not _SECRET.fullmatch(secret):
        raise UsageError(f"{what} must be 1 to 1,024 ASCII characters, without spaces")


def _tls_variable(name: str) -> str:
    return f"DPCTL_TLS_{name.upper()}"


def default_tls(**given: str | bool | None) -> Tls | None:
    """The given fields, and the rest from DPCTL_TLS_CA and its like."""
    ca, cert, key, name, mutual = (
        str(given.get(name) or os.environ.get(_tls_variable(name), "")) or None
        for name in ("ca", "cert", "key", "name", "mutual")
    )
    is_mutual = (mutual or "0").lower() not in ("0", "false", "no")
    is_wanted = ca or cert or key or is_mutual
    return Tls(ca=ca, cert=cert, key=key, name=name, mutual=is_mutual) if is_wanted else None


def saved_token_path(scheduler: str) -> Path:
    """Where `dpctl up` leaves a token of its own making, for the same user's other commands."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "dpmesh", f"token-{scheduler}")


def default_token(scheduler: str) -> str | None:
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token
    saved = map(saved_token_path, scheduler.split(","))
    return next((read_text(path).strip() for path in saved if os.access(path, os.R_OK)), None)


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
