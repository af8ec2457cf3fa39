"""A client of the real anthropic package, and the request that its tests start from."""

import anthropic
from chats import HELLO, WEATHER

REQUEST = {"model": "any", "messages": HELLO, "max_tokens": 200}
TOOLS = [{"name": "weather", "description": "Of a city", "input_schema": WEATHER}]


def connect(gateway):
    # Strictly, every answer must also fit the package's own types.
    return anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0, _strict_response_validation=True)
