"""Fixtures for tests through the real openai package."""

import pytest
from openai_client import connect


@pytest.fixture
def client(scripted, gateway):
    with connect(gateway) as connected:
        yield connected
