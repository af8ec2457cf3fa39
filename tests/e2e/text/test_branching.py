"""A request tells the daemon how much of its prompt a new conversation, and the next user's turn, will have too.

With KMOE_TEMPLATES=FOLDER, the same is checked for each published template there."""

import os
from pathlib import Path

import pytest
from chats import Rejected, post, tool
from gateway import Gateway
from histories import TEMPLATES, call, says
from scripted import ScriptedDaemon

PUBLISHED = Path(os.environ["KMOE_TEMPLATES"]).glob("*.jinja") if "KMOE_TEMPLATES" in os.environ else []
SOURCES = TEMPLATES | {path.stem: path.read_text() for path in sorted(PUBLISHED)}
SYSTEM = says("system", "Keep to the rules.")
TALK = [SYSTEM, says("user", "Hello"), says("assistant", "Hello"), says("user", "Find the leak.")]


def tool_step(key):
    asked = says("assistant", None, reasoning_content="Next.", tool_calls=[call("f", '{"a": 1}', key)])
    return [asked, says("tool", "Nothing", tool_call_id=key)]


@pytest.fixture(scope="module")
def served():
    with ScriptedDaemon() as model, Gateway(model.endpoint) as gateway:
        yield model, gateway


def send(served, messages, **request):
    post(served[1], {"messages": messages, "max_tokens": 1, "tools": [tool("f")], **request})
    return served[0].requests[-1]


def common(first, second):
    return len(os.path.commonprefix([list(first.tokens), list(second.tokens)]))


@pytest.mark.parametrize("name", SOURCES)
def test_later_prompts_leave_it_where_it_says(served, name):
    served[0].load(SOURCES[name])
    if name not in TEMPLATES:
        try:
            send(served, TALK)
        except Rejected as refusal:
            pytest.skip(f"it is not for such a chat: {refusal}")
    for messages in TALK, TALK + tool_step("a") + tool_step("b"):
        request = send(served, messages)
        assert request.system_tokens == common(request, send(served, [SYSTEM, says("user", "Something else")]))
        later = send(served, [*messages, says("assistant", "Found."), says("user", "Mend it.")])
        assert request.lasting_tokens == common(request, later) > 0


def test_they_are_those_of_the_messages_that_truncation_keeps(served):
    served[0].load(TEMPLATES["strict"])
    old = [says("user", "x" * 40000), says("assistant", "Yes")]
    request = send(served, [SYSTEM, *old, *TALK[1:], *tool_step("a")], truncation="auto")
    assert bytes(request.tokens[: request.lasting_tokens]).endswith(b"Find the leak.[assistant]")
    assert len(request.tokens) < 1000
