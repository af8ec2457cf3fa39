"""The schemas that pydantic writes for its ordinary types, through the real openai package."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import openai
import pydantic
import pytest
from chats import HELLO

pytestmark = pytest.mark.sdk


class Record(pydantic.BaseModel):
    tags: set[str]
    where: Path
    link: pydantic.HttpUrl
    key: pydantic.UUID4
    step: Annotated[float, pydantic.Field(multiple_of=0.25)]
    price: Decimal


RECORD = {
    "tags": ["a", "b"],
    "where": "x/y",
    "link": "https://example.org/a?b=1",
    "key": "3f2b8c1e-9d4a-4c6b-8e1f-0a2b3c4d5e6f",
    "step": 1.75,
    "price": "19.99",
}


def test_as_a_reply_and_as_a_strict_tool(scripted, gateway):
    expected = Record.model_validate(RECORD)
    with openai.OpenAI(base_url=gateway.url + "/v1", api_key="none", max_retries=0) as client:

        def message(script, **request):
            scripted.say(script)
            return client.chat.completions.parse(model="any", messages=HELLO, **request).choices[0].message

        assert message(json.dumps(RECORD), response_format=Record).parsed == expected
        call = "<tool_call>" + json.dumps({"name": "Record", "arguments": RECORD}) + "</tool_call>"
        [made] = message(call, tools=[openai.pydantic_function_tool(Record)]).tool_calls
        assert made.function.parsed_arguments == expected
        with pytest.raises(openai.InternalServerError, match="multipleOf"):
            message(json.dumps(RECORD | {"step": 1.8}), response_format=Record)
