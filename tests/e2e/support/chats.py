"""Chat requests through the gateway, whole or streamed, as one form of result."""

import json

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


class Rejected(Exception):
    def __init__(self, status, error):
        self.status, self.parameter = status, error.get("param")
        super().__init__(error["message"])


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def post(gateway, request):
    """The body of the answer, which must be UTF-8."""
    answer = gateway.ask("/v1/chat/completions", {"model": "any", "messages": HELLO, **request})
    if answer.status != 200:
        raise Rejected(answer.status, answer.json["error"])
    return answer.text


def whole(gateway, **request):
    """(reasoning, content, [(name, arguments)], finish_reason)"""
    [choice] = json.loads(post(gateway, request))["choices"]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
    return message.get("reasoning_content") or "", message["content"] or "", calls, choice["finish_reason"]


def streamed(gateway, **request):
    reasoning, content, calls, finish = "", "", {}, None
    for line in post(gateway, {**request, "stream": True}).split("\n"):
        for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else []:
            delta, finish = choice["delta"], choice["finish_reason"] or finish
            reasoning += delta.get("reasoning_content") or ""
            content += delta.get("content") or ""
            for call in delta.get("tool_calls") or []:
                name, arguments = calls.get(call["index"], ("", ""))
                calls[call["index"]] = (
                    name + call["function"].get("name", ""),
                    arguments + call["function"].get("arguments", ""),
                )
    return reasoning, content, list(calls.values()), finish


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_order(prompt, *texts):
    places = [prompt.index(each) for each in texts]
    return places == sorted(places)
