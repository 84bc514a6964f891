"""Fixtures that several tests of dpctl share."""

import socket

import pytest


@pytest.fixture
def nobody():
    """An address that stays ours, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
