"""Fixtures for tests through the real anthropic package."""

import pytest
from anthropic_client import REQUEST, connect


@pytest.fixture
def client(scripted, gateway):
    with connect(gateway) as connected:
        yield connected


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**members):
        with client.messages.stream(**members) as stream:
            return stream.get_final_message()

    return lambda **members: (client.messages.create if request.param == "whole" else streamed)(**REQUEST | members)
