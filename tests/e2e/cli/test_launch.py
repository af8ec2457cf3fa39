"""kmoe launch, with stand-ins for the agents. tests/agents/check runs the real Claude Code and Codex."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from chats import HELLO
from gateway import CHAT, Gateway
from harness import BIN, ONE_CORE, PATIENCE, load_case, run, wait_until
from recorder import Recorder

AGENTS = ["claude", "codex", "opencode", "aider"]
OWN_KEY, ELSEWHERE = "sk-the-users-own", "http://elsewhere.invalid"
# It reports how it was started, outlives Ctrl-C as an agent does, and ends with its input.
STAND_IN = f"""#!{sys.executable} -SI
import json, os, signal, sys
if sys.argv[1:] == ["--version"]:
    sys.exit(print(os.environ.get("VERSION", "1.18.15")))
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(json.dumps([sys.argv[1:], dict(os.environ)]), flush=True)
sys.stdin.read()
sys.exit(7)
"""


@dataclass
class Settings:
    api: str  # the address, with /v1
    key: str
    model: str
    context: int
    output: int


@dataclass
class Session:
    agent: str
    process: subprocess.Popen
    arguments: list
    env: dict

    def flag(self, name):
        return next(argument.split("=", 1)[1] for argument in self.arguments if argument.startswith(f"--{name}="))

    @property
    def settings(self):
        """As the agent would read them."""
        env = self.env
        if self.agent == "claude":
            limits = (int(env[f"CLAUDE_CODE_MAX_{name}_TOKENS"]) for name in ("CONTEXT", "OUTPUT"))
            return Settings(
                env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"], env["ANTHROPIC_MODEL"], *limits
            )
        if self.agent == "codex":
            config = tomllib.loads(
                "\n".join(b for a, b in zip(self.arguments, self.arguments[1:], strict=False) if a == "-c")
            )
            provider, context = config["model_providers"][config["model_provider"]], config["model_context_window"]
            output = context - config["model_auto_compact_token_limit"]
            return Settings(provider["base_url"], env[provider["env_key"]], config["model"], context, output)
        if self.agent == "opencode":
            config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
            name, model = config["model"].split("/")
            options, limit = config["provider"][name]["options"], config["provider"][name]["models"][model]["limit"]
            return Settings(options["baseURL"], options["apiKey"], model, limit["context"], limit["output"])
        extra = json.loads(Path(self.flag("model-settings-file")).read_text())[0]["extra_params"]
        limits = json.loads(Path(self.flag("model-metadata-file")).read_text())[self.flag("model")]
        context, model = (
            limits["max_input_tokens"] + limits["max_output_tokens"],
            self.flag("model").removeprefix("openai/"),
        )
        return Settings(extra["api_base"], extra["api_key"], model, context, extra["max_tokens"])

    def chat(self, key=None):
        headers = {"Authorization": f"Bearer {key or self.settings.key}"}
        url = self.settings.api.removesuffix("/v1") + CHAT
        request = urllib.request.Request(url, json.dumps({"messages": HELLO}).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    def end(self):
        """Returns what kmoe wrote."""
        _, errors = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 7, errors
        return errors


@pytest.fixture
def env(tmp_path):
    for name in "bin", "home":
        (tmp_path / name).mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    return {
        "PATH": f"{tmp_path}/absent:{tmp_path}/bin",
        "HOME": f"{tmp_path}/home",
        "XDG_STATE_HOME": str(tmp_path),
        "KMOE_API_KEY": "",
    }


@pytest.fixture
def launch(scripted, env):
    """launch(agent, *arguments, **variables) gives a Session. It looks at no port unless it is given one."""
    with contextlib.ExitStack() as stack:

        def start(agent, *arguments, **variables):
            command = [BIN / "kmoe", "--connect", scripted.endpoint, "launch", "--port", 0, agent, *arguments]
            inherited = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = subprocess.Popen(
                map(str, command), env=inherited | env | variables, text=True, start_new_session=True, **pipes
            )
            stack.enter_context(process)
            line = process.stdout.readline()
            assert line, process.stderr.read()
            return Session(agent, process, *json.loads(line))

        yield start


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_gets_a_private_gateway_and_the_models_limits(launch, gateway, env, agent):
    own = {"ANTHROPIC_API_KEY": OWN_KEY, "ANTHROPIC_AUTH_TOKEN": OWN_KEY, "OPENAI_API_KEY": OWN_KEY}
    session = launch(agent, "--", "--its-flag", "two words", "", ANTHROPIC_BASE_URL=ELSEWHERE, **own)
    settings, listed = session.settings, gateway.ask("/v1/models").json["data"][0]
    assert (settings.model, settings.context, settings.output) == ("scripted", 32768, listed["max_output_tokens"])
    assert session.arguments[-3:] == ["--its-flag", "two words", ""]
    assert session.chat() == "OK"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        session.chat(key=OWN_KEY)
    assert not [argument for argument in session.arguments if settings.key in argument]
    assert ("needs a context length of about 65536" in session.end()) == (agent == "claude")
    assert not os.listdir(env["HOME"])


@pytest.mark.parametrize("ending", [None, signal.SIGKILL])
def test_the_private_gateway_outlives_ctrl_c_and_ends_with_the_agent(launch, tmp_path, ending):
    session = launch("codex")
    os.killpg(session.process.pid, signal.SIGINT)
    assert session.chat() == "OK"
    assert "stopped" not in (tmp_path / "kmoe/gateway.log").read_text()
    if ending:
        session.process.send_signal(ending)
    session.process.communicate(timeout=PATIENCE)
    wait_until(lambda: "stopped" in (tmp_path / "kmoe/gateway.log").read_text())


def test_sessions_share_cached_prefixes_and_keep_their_own_files(launch, scripted, tmp_path):
    sessions = [launch("aider"), launch("aider"), launch("aider", "--salt", "mine")]
    assert len({session.settings.api for session in sessions}) == 3
    assert [session.chat() for session in sessions] == ["OK"] * 3
    assert scripted.salts[-3] == scripted.salts[-2] != scripted.salts[-1]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "kmoe").iterdir()} == {0o600}


def test_a_gateway_of_the_same_daemon_is_used(launch, gateway):
    session = launch("claude", "--port", gateway.address[1])
    assert session.settings.api == f"{gateway.url}/v1"
    assert session.chat() == "OK"
    assert launch("claude", "--port", gateway.address[1], KMOE_SALT="mine").settings.api != session.settings.api


def test_another_daemons_gateway_is_passed_over(launch, start_daemon):
    daemon = start_daemon(load_case("qwen3-moe").model, *ONE_CORE)
    with Gateway(daemon.endpoint) as other:
        assert launch("claude", "--port", other.address[1]).settings.model == "scripted"


def test_another_program_on_the_port_is_passed_over_and_gets_no_key(launch):
    with Recorder() as other:
        assert launch("claude", "--port", other.server_port, KMOE_API_KEY=OWN_KEY).chat() == "OK"
    assert other.requests
    assert OWN_KEY not in "".join(other.requests)


@pytest.mark.parametrize("form", ["http://{}", "http://{}/v1/", "{}"])
def test_a_named_gateway_is_used_with_its_key(launch, scripted, env, form):
    with Gateway(scripted.endpoint, env={"KMOE_API_KEY": "secret"}) as named:
        url = form.format(named.url.removeprefix("http://"))
        assert launch("codex", "--gateway", url, KMOE_API_KEY="secret\n").chat() == "OK"
        assert "set $KMOE_API_KEY" in run("kmoe", "launch", "codex", "--gateway", url, env=env).stderr


@pytest.mark.parametrize("agent", AGENTS)
def test_a_models_name_stays_a_name_and_a_reply_leaves_room(launch, agent):
    with Recorder(id='-a/b "c"[1m]#{env:HOME}é', max_output_tokens=131072) as named:
        settings = launch(agent, "--gateway", named.url).settings
    assert re.fullmatch(r"\w[\w.-]+", settings.model, re.ASCII)
    assert (settings.context, settings.output) == (131072, 32768)


@pytest.mark.parametrize(("own", "wanted"), [("", "127.0.0.1"), ("intranet", "127.0.0.1,intranet"), ("*", "*")])
def test_the_gateway_is_reached_past_a_proxy(launch, own, wanted):
    with Recorder() as proxy:
        got = launch("aider", http_proxy=proxy.url, NO_PROXY=own).env
    assert (got["http_proxy"], got["no_proxy"], got["NO_PROXY"], proxy.requests) == (proxy.url, wanted, wanted, [])


def test_claude_gets_no_other_provider_or_credentials(launch):
    own = dict.fromkeys(["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"], OWN_KEY)
    session = launch("claude", CLAUDE_CODE_USE_BEDROCK="1", **own)
    assert not {*own, "CLAUDE_CODE_USE_BEDROCK"} & set(session.env)
    assert json.loads(session.arguments[1])["env"].items() < session.env.items()


@pytest.mark.parametrize(
    ("version", "given", "wanted"),
    [
        ("1.18.15", "run hello", "run hello"),
        ("opencode v2.2.0", "", "--standalone"),
        ("opencode v2.2.0", "run hello", "run --standalone hello"),
        ("opencode v2.2.0", "/ --continue", "--standalone / --continue"),
        ("opencode v2.2.0", "run --standalone", "run --standalone"),
        ("opencode v2.2.0", "upgrade", "upgrade"),
    ],
)
def test_opencode_2_does_not_use_its_shared_server(launch, version, given, wanted):
    assert launch("opencode", "--", *given.split(), VERSION=version).arguments == wanted.split()


def test_opencode_keeps_the_users_inline_settings(launch):
    own = '{/* mine */ "model": "other/model", "agent": {"build": {"model": "other/model", "permission": "deny"}}}'
    config = json.loads(launch("opencode", OPENCODE_CONFIG_CONTENT=own).env["OPENCODE_CONFIG_CONTENT"])
    assert config["agent"]["build"] == {"model": "kmoe-launch/scripted", "permission": "deny"}
    assert config["enabled_providers"] == ["kmoe-launch"]


def test_errors(env, tmp_path):
    def refusal(*arguments):
        result = run(
            "kmoe",
            "--connect",
            f"ipc://{os.environ['XDG_RUNTIME_DIR']}/absent",
            "launch",
            "--port",
            0,
            *arguments,
            env=env,
        )
        assert not result.stdout
        return f"{result.returncode} {result.stderr}"

    assert re.match(r"2 .*needs an agent's name: claude\|", refusal())
    assert re.match(r'2 .*unknown agent "vim"; give one of claude\|', refusal("vim"))
    assert re.match(r"1 .*no daemon", refusal("codex"))
    assert re.match(r"1 .*--gateway takes an address", refusal("codex", "--gateway", "file:///v1"))
    assert re.match(r"2 .*cannot go with --gateway", refusal("codex", "--gateway", "file:///v1", "--salt", "mine"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert re.match(
            r"1 .*cannot reach a gateway", refusal("codex", "--gateway", f"127.0.0.1:{closed.getsockname()[1]}")
        )
    with Recorder(context_length=None) as other:
        assert re.match(r"1 .*gives no context_length", refusal("codex", "--gateway", other.url))
    (tmp_path / "bin/codex").unlink()
    assert re.match(r'1 .*"codex" is not on the PATH; install Codex', refusal("codex"))
