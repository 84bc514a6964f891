"""These helpers use dpmesh only from outside, so they work alike on this tree and on a release."""

import json
import ssl
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

import trustme

from tests.support.processes import ROOT
from tests.support.waiting import LIMIT_S

RELEASED_BIN = ROOT / ".venv" / "released" / "bin"
ENDLESS = {"prompt": "Once", "max_tokens": 100_000, "ignore_eos": True, "temperature": 0, "stream": True}
SHORT = {"prompt": "Once", "max_tokens": 4, "ignore_eos": True, "temperature": 0}


def printed(result):
    """The JSON from a command that must succeed."""
    assert result.returncode == 0, f"{' '.join(map(str, result.args))}: {result.stderr}"
    return json.loads(result.stdout)


@contextmanager
def opened(url, body=None, headers=None, tls=None):
    """The reply to a GET, or to a POST of `body`. Leaving hangs up."""
    parts = urlsplit(url)
    kind, options = (HTTPSConnection, {"context": tls}) if tls else (HTTPConnection, {})
    with closing(kind(parts.netloc, timeout=LIMIT_S, **options)) as connection:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, parts.path, data, {"content-type": "application/json", **(headers or {})})
        with connection.getresponse() as reply:
            yield reply


def fetch(*args, **options):
    """A whole reply, with its body as `text`."""
    with opened(*args, **options) as reply:
        reply.text = reply.read().decode()
        return reply


def write_certificates(folder):
    """Writes ca.pem, cert.pem and key.pem for the name mesh.test, and returns a client's context."""
    authority = trustme.CA()
    issued = authority.issue_cert("mesh.test")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    context.check_hostname = False
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context
