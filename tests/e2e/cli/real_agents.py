"""The real Claude Code and Codex, under kmoe launch, do a task with a scripted model. tests/agents/check runs this."""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import BIN, PATIENCE, ROOT, wait_until
from recorder import Recorder
from scripted import ScriptedDaemon

CONTEXT = 160_000  # each byte is a token
LOG_BYTES, MAX_TURNS = 8000, 40
# As in published templates, reasoning is shown only since the user's last message, and a later system message fails.
TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools or messages[0].role == 'system' %}<|im_start|>system
{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
{%- for tool in tools or [] %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' %}{% if not loop.first %}{{ raise_exception('a system message must be first') }}{% endif %}
{%- elif m.role == 'user' %}<|im_start|>user
{{ m.content }}<|im_end|>
{% elif m.role == 'tool' %}<|im_start|>user
<tool_response>
{{ m.content }}
</tool_response><|im_end|>
{% elif m.role == 'assistant' %}<|im_start|>assistant
{% if loop.index0 > last.user %}<think>
{{ m.reasoning_content | trim }}
</think>

{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% else %}{{ raise_exception('unknown role') }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}
{%- endif %}"""
ASSISTANT = "<|im_start|>assistant\n"
SUMMARY, DONE = "So far the typo is mended, and logs are being read.", "The task is finished."
OWN_KEY = "sk-the-users-own"
ELSEWHERE = "http://127.0.0.1:9"  # nothing listens in this network


@dataclass
class Turn:
    kind: str  # "step", "compaction", "overflow" or "early overflow"
    prompt: str
    tokens: int
    reply: str = ""


class Model(ScriptedDaemon):
    """Summarizes when it is asked to, and otherwise says the next of `steps`, a generator that is sent each prompt."""

    def __init__(self, task, *arguments):
        super().__init__(TEMPLATE, context=CONTEXT)
        self.turns, self.overflow_is_due = [], False
        self.steps = task(self, *arguments)
        next(self.steps)

    def count(self, kind):
        return sum(turn.kind == kind for turn in self.turns)

    def begin(self, key, request):
        prompt = b"".join(self.pieces[i] for i in request.tokens).decode()
        turn = Turn("overflow" if self.overflow_is_due else "early overflow", prompt, len(request.tokens))
        if turn.tokens <= CONTEXT:
            *earlier, news, _ = ["", *prompt.split(ASSISTANT)]
            turn.kind = "compaction" if any(earlier) and "summary" in news and SUMMARY not in news else "step"
            text = f"<summary>{SUMMARY}</summary>" if turn.kind == "compaction" else self.steps.send(turn)
            turn.reply = (
                text if prompt.endswith("</think>\n\n") else f"<think>\nStep {len(self.turns)}.\n</think>\n\n{text}"
            )
            self.say(turn.reply)
        self.turns.append(turn)
        super().begin(key, request)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Claude:
    name, program = "claude", "claude_agent_sdk/_bundled/claude"
    arguments = ("--allowedTools", "Read,Edit", "--permission-mode", "default", "-p", "Mend the typos.")

    def settings(self):
        variables = {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_API_KEY": OWN_KEY, "ANTHROPIC_AUTH_TOKEN": OWN_KEY}
        variables |= {"ANTHROPIC_CUSTOM_HEADERS": f"x-own: {OWN_KEY}", "CLAUDE_CODE_USE_BEDROCK": "1"}
        variables |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "1000000", "HTTP_PROXY": ELSEWHERE, "NO_PROXY": "intranet"}
        own = {"model": "other", "apiKeyHelper": f"echo {OWN_KEY}", "env": variables}
        return {".claude/settings.json": json.dumps(own)}

    def read(self, path):
        return call("Read", file_path=str(path))

    view = read

    def edit(self, path, old, new):
        return call("Edit", file_path=str(path), old_string=old, new_string=new)


class Codex:
    name, program = "codex", "codex_cli_bin/bin/codex"
    arguments = ("exec", "--skip-git-repo-check", "-c", "sandbox_mode=danger-full-access", "Mend the typos.")

    def settings(self):
        provider = f'{{name = "own", base_url = "{ELSEWHERE}", env_key = "OPENAI_API_KEY"}}'
        own = 'model = "other"\nmodel_provider = "kmoe"\nmodel_context_window = 1000000\n'
        own += f"model_providers.kmoe = {provider}\n"
        return {".codex/config.toml": own, ".codex/auth.json": json.dumps({"OPENAI_API_KEY": OWN_KEY})}

    def read(self, path):
        return call("exec_command", cmd=f"cat {path}")

    def view(self, path):
        return call("view_image", path=str(path))

    def edit(self, path, old, new):
        patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch"
        return call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND")


def task(model, agent, work):
    def read_logs(count):
        paths = [work / f"{len(model.turns)}-{n}.log" for n in range(count)]
        for path in paths:
            path.write_text("".join(f"{path.name:9} {n:05} {'all is well ' * 7}\n" for n in range(LOG_BYTES // 100)))
        return "".join(map(agent.read, paths))

    yield
    yield agent.read(work / "notes.txt")
    yield agent.view(work / "picture.png")
    turn = yield agent.edit(work / "notes.txt", "Helo, world", "Hello, world")
    # In small steps, the agent must compact before the context is full.
    while not model.count("compaction") and len(model.turns) < MAX_TURNS:
        turn = yield read_logs(1)
    while turn.tokens < CONTEXT // 2 and len(model.turns) < MAX_TURNS:
        turn = yield read_logs(1)
    # An agent takes four bytes for a token, so it underrates this step, which overflows.
    model.overflow_is_due = True
    yield read_logs((CONTEXT - turn.tokens) // LOG_BYTES + 1)
    yield agent.read(work / "notes.txt")
    yield agent.edit(work / "notes.txt", "Goodby", "Goodbye")
    while True:
        yield DONE


def launch(agent, folder, *arguments):
    """With a scratch home, and an environment that points elsewhere."""
    (program,) = Path(os.environ["AGENTS_VENV"]).glob(f"lib/*/site-packages/{agent.program}")
    env = {"HOME": folder / "home", "PATH": f"{program.parent}:/usr/bin:/bin", "LANG": "C.UTF-8"}
    env |= {
        "ANTHROPIC_API_KEY": OWN_KEY,
        "OPENAI_API_KEY": OWN_KEY,
        "OPENAI_BASE_URL": ELSEWHERE,
        "http_proxy": ELSEWHERE,
    }
    keywords = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run([BIN / "kmoe", "launch", agent.name, *arguments], env=env, cwd=folder / "work", **keywords)


@pytest.fixture(params=[Claude(), Codex()], ids=lambda agent: agent.name)
def agent(request, tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/agents/check"
    files = {tmp_path / "home" / name: text for name, text in request.param.settings().items()}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "home/.claude.json").write_text(json.dumps({"primaryApiKey": OWN_KEY}))  # as after a login
    (tmp_path / "work").mkdir()
    yield request.param
    assert {path: path.read_text() for path in files} == files


def as_sent_back(turn):
    """What the next prompt must start with. Claude Code rewrites the arguments of Edit, to add a default."""
    return turn.prompt + re.sub(r'(?s)(?<="name": "Edit", "arguments": \{).*', "", turn.reply)


def test_a_task_is_finished(agent, tmp_path):
    work, log_path = tmp_path / "work", tmp_path / "home/.local/state/kmoe/gateway.log"
    (work / "notes.txt").write_text("Helo, world\nGoodby\n")
    shutil.copy(ROOT / "docs/chat.png", work / "picture.png")
    with Model(task, agent, work) as model:
        result = launch(agent, tmp_path, "--connect", model.endpoint, "--port", "0", "--", *agent.arguments)
        log = wait_until(lambda: "stopped" in (text := log_path.read_text()) and text)
    print(log, *(f"{turn.kind}: {turn.tokens} tokens" for turn in model.turns), sep="\n")
    for number, turn in enumerate(model.turns):
        (tmp_path / f"turn-{number}.txt").write_text(turn.prompt + turn.reply)

    assert (result.returncode, result.stdout.strip()) == (0, DONE), result.stderr[-2000:]
    assert (work / "notes.txt").read_text() == "Hello, world\nGoodbye\n"
    read, picture = (turn.prompt.split(ASSISTANT)[-2] for turn in model.turns[1:3])
    assert "Step 0." in read  # thinking is on, and comes back
    assert "Helo, world" in read
    assert "image" in picture.split("</tool_call>")[1]
    kinds = [turn.kind for turn in model.turns]
    assert "early overflow" not in kinds
    assert "compaction" in kinds[: kinds.index("overflow")]
    assert "compaction" in kinds[kinds.index("overflow") :]
    failures = re.findall(r"(?m)^.* /\S* (?:[45]\d\d, |200, .*: ).*", log)  # a stream may fail after its 200
    assert [line for line in failures if f"the context length is {CONTEXT}" not in line] == []
    for number, (before, after) in enumerate(itertools.pairwise(model.turns)):
        if before.kind == "step" and after.kind != "compaction":
            extends = after.prompt.startswith(as_sent_back(before))
            assert extends, f"turn-{number + 1}.txt does not go on from turn-{number}.txt, in {tmp_path}"


def test_the_users_own_key_is_not_sent(agent, tmp_path):
    with Recorder() as recorder:
        launch(agent, tmp_path, "--gateway", recorder.url, "--", *agent.arguments)
    assert any(request.startswith("POST /v1/") and "Bearer none" in request for request in recorder.requests)
    assert not [request for request in recorder.requests if OWN_KEY in request]
