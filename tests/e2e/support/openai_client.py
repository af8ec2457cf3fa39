"""A client of the real openai package."""

import openai


def connect(gateway):
    # Strictly, every answer must also fit the package's own types.
    return openai.OpenAI(base_url=gateway.url + "/v1", api_key="none", max_retries=0, _strict_response_validation=True)
