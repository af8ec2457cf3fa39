"""kmoe chat, in a terminal and in a pipe."""

import json
import re
import resource

import pytest
from harness import wait_until
from terminal import Terminal, plain

pytestmark = pytest.mark.sanitizer_every(1)


def turns(prompt):
    return re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt)


@pytest.fixture
def open_chat(scripted, tmp_path):
    def start(*flags, editrc="", stdout=None):
        (tmp_path / "editrc").write_text(editrc + "\n")
        env = {"XDG_STATE_HOME": tmp_path, "EDITRC": tmp_path / "editrc"}
        return Terminal("--connect", scripted.endpoint, "chat", *flags, env=env, stdout=stdout)

    return start


@pytest.fixture
def chat(open_chat):
    with open_chat() as terminal:
        assert "scripted, with a context length of 32768 tokens" in terminal.prompt()
        yield terminal
        assert terminal.leave() == 0, terminal.unread


def test_a_conversation_with_dimmed_reasoning_and_rates(scripted, chat):
    scripted.say("<think>Hm</think>Grüezi 🙂")
    shown = chat.ask("Hello")
    assert shown.startswith("\x1b[2mHm\x1b[0m\n\nGrüezi 🙂\n")
    assert re.search(r"\[16 tokens, 60.0/s; prompt \d+ tokens, 0 cached, \d+/s]", shown)
    chat.ask("你好")
    assert turns(scripted.prompts[-1]) == [
        ("user", "Hello"), ("assistant", "<think>Hm</think>Grüezi 🙂"), ("user", "你好"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "keys, message",
    [
        ("ac\x1b[Db\x05d", "abcd"),
        ("one two\x17é🙂\x7f\x01>", ">one é"),
        ("a\x1b\rb", "a\nb"),
        ("\x1b[200~a\r\n\tb\r/bye\x1b[201~", "a\n\tb\n/bye"),
        ("/usr/bin is what?", "/usr/bin is what?"),
    ],
)
def test_editing(scripted, chat, keys, message):
    chat.ask(keys)
    assert turns(scripted.prompts[-1]) == [("user", message)]


@pytest.mark.parametrize("lines, message", [(["a\\", "b"], "a\nb"), (['"""', "a", "", " b\\", '"""'], "a\n\n b\\")])
def test_several_lines(scripted, chat, lines, message):
    for line in lines[:-1]:
        chat.type(line + "\r")
        chat.prompt("... ")
    chat.ask(lines[-1])
    assert turns(scripted.prompts[-1]) == [("user", message)]


def test_the_history_outlasts_the_chat(scripted, open_chat, tmp_path):
    for flags, keys in [([], "kept é"), (["--no-history"], "secret"), ([], "\x1b[A")]:
        with open_chat(*flags) as terminal:
            terminal.prompt()
            terminal.ask(keys)
            assert terminal.leave("/bye\r" if flags else "\x04") == 0
    assert turns(scripted.prompts[-1]) == [("user", "kept é")]
    assert (tmp_path / "kmoe/history").stat().st_mode & 0o077 == 0


def test_control_c_stops_only_the_reply(scripted, chat):
    cancelled = scripted.cancelled
    scripted.say("Once upon", hold=True)
    chat.type("Story\r")
    chat.until("Once upon")
    chat.type("\x03")
    assert "stopped after 9 tokens" in chat.prompt()
    wait_until(lambda: scripted.cancelled > cancelled)
    assert chat.ask("More").startswith("OK")
    assert turns(scripted.prompts[-1]) == [("user", "Story"), ("assistant", "Once upon"), ("user", "More")]


@pytest.mark.parametrize(
    "editrc, keys, shown",
    [
        ("", "never sent", "sent"),
        ("", "never sent " * 300, "sent"),
        ("", "never sent\\\rnor this", "nor this"),
        ("", "never sent\x12", "bck:"),
        ("", "never sent\x1b", "sent"),
        ("", "never sent\x1b[200~without an end", "sent"),
        ("", "\x13never sent", "sent"),
        ("bind -e", "never sent", "sent"),
        ("bind -v", "never sent", "sent"),
        ("bind -v", "never sent\x1bhh", "sent"),
    ],
    ids=["idle", "busy", "continued", "search", "escape", "paste", "control_s", "emacs", "vi_insert", "vi_command"],
)
def test_control_c_drops_the_line(scripted, open_chat, editrc, keys, shown):
    with open_chat(editrc=editrc) as chat:
        chat.prompt()
        chat.type(keys)
        chat.until(shown)
        chat.type("\x03")
        chat.prompt()
        chat.type("More\r")
        chat.until("OK")
        chat.prompt()
        assert chat.leave() == 0
    assert turns(scripted.prompts[-1]) == [("user", "More")]


def test_control_c_drops_the_line_without_editing(scripted, open_chat):
    with open_chat(editrc="edit off") as chat:
        chat.until(">>> ")
        chat.type("never sent")
        chat.until("sent")
        chat.interrupt()
        chat.type("More\r")
        chat.until("OK")
        assert chat.leave("/bye\r") == 0
    assert turns(scripted.prompts[-1]) == [("user", "More")]


def test_redirected_output_is_whole_before_each_line_is_read(open_chat, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output, open_chat(stdout=output) as chat:
        for keys, ending in [
            ("", "lists the commands.\n\n>>> "),
            ("a\\\r", ">>> ... "),
            ("b\r", "/s]\n\n>>> "),
            ("/help\r", '""".\n>>> '),
        ]:
            chat.type(keys)
            wait_until(lambda ending=ending: log.read_text().endswith(ending))
        assert chat.leave() == 0
    assert log.read_text().count(">>> ") == 3


def test_control_c_with_the_output_in_a_file(scripted, open_chat, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output, open_chat(stdout=output) as chat:
        wait_until(lambda: ">>> " in log.read_text())
        chat.type("never sent")
        chat.until("sent")
        chat.interrupt()
        scripted.say("Once upon", hold=True)
        chat.type("Story\r")
        wait_until(lambda: "Once upon" in log.read_text())
        chat.interrupt()
        wait_until(lambda: "stopped after 9 tokens" in log.read_text())
        assert chat.leave("More\r/bye\r") == 0
    assert turns(scripted.prompts[-1]) == [("user", "Story"), ("assistant", "Once upon"), ("user", "More")]
    assert "\x1b" not in log.read_text()


def test_a_paste_is_text_after_the_keys_are_reset(scripted, open_chat):
    with open_chat(editrc="bind -e") as chat:
        chat.prompt()
        chat.ask("see \x1b[200~dd\rx\x1b[201~ there")
    assert turns(scripted.prompts[-1]) == [("user", "see dd\nx there")]


@pytest.mark.parametrize("editrc, marked", [("", True), ("bind -v", False)])
def test_pastes_are_marked_unless_vi_would_obey_the_marks(open_chat, editrc, marked):
    with open_chat(editrc=editrc) as chat:
        assert ("\x1b[?2004h" in chat.prompt()) == marked


def test_commands(scripted, chat, tmp_path):
    for line in "/system Be brief", "/set temperature 0.5", "/set think off", "one", "two", "/undo":
        chat.ask(line)
    assert scripted.requests[-1].sampling.temperature == 0.5 and scripted.prompts[-1].endswith("<think></think>")
    scripted.say("Again")
    chat.ask("/retry")
    file = tmp_path / "a chat.json"
    assert "saved" in chat.ask(f"/save {file}") and "File exists" in chat.ask(f"/save {file}")
    assert [message["content"] for message in json.loads(file.read_text())["messages"]] == ["Be brief", "one", "Again"]
    chat.ask("/clear")
    chat.ask("new")
    assert turns(scripted.prompts[-1]) == [("system", "Be brief"), ("user", "new")]
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    chat.ask(f"/load {file}")
    assert "top-p" in chat.ask("/help") and "warm" in chat.ask("/set temperature warm")
    assert "No such file" in chat.ask(f"/load {tmp_path}/absent")
    chat.ask("on")
    assert [text for _, text in turns(scripted.prompts[-1])] == ["Be brief", "one", "Again", "on"]


def test_a_failure_keeps_the_conversation(scripted, chat):
    chat.ask("one")
    scripted.stop()
    try:
        assert "kmoe: " in plain(chat.ask("lost"))
    finally:
        scripted.start()
    chat.ask("two")
    assert [text for _, text in turns(scripted.prompts[-1])] == ["one", "OK", "two"]


def test_a_reply_cannot_command_the_terminal(scripted, chat):
    scripted.say("a\x1b]0;title\x07\x9b2J\rb")
    assert not set(chat.ask("Hello").partition("\n")[0]) & set("\x1b\x07\x9b\r")


def test_a_pipe_gets_the_content_alone(scripted):
    scripted.say("<think>Hm</think>Yes")
    result = scripted.kmoe("chat", "--system", "Be brief", "--seed", 7, input="\ufeffIs it?\r\n", check=True)
    assert (result.stdout, result.stderr.strip()) == ("Yes\n", "Thinking: Hm")
    assert turns(scripted.prompts[-1]) == [("system", "Be brief"), ("user", "Is it?")]
    assert "empty" in scripted.kmoe("chat", input="\n").stderr
    assert scripted.kmoe("chat", "Hi", "--top-p", 2).returncode == 2


def test_a_full_disk_is_said_and_cuts_no_file(chat, tmp_path):
    def limit(size):
        resource.prlimit(chat.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    history, saved = tmp_path / "kmoe/history", tmp_path / "chat.json"
    chat.ask("first")
    before = history.read_text()
    limit(len(before) + 2)
    assert "cannot keep the history" in chat.ask("second")
    assert "cannot write" in chat.ask(f"/save {saved}")
    assert history.read_text() == before and list(history.parent.iterdir()) == [history] and not saved.exists()
    limit(resource.RLIM_INFINITY)
    assert "saved" in chat.ask(f"/save {saved}")
    assert len(json.loads(saved.read_text())["messages"]) == 4
    assert history.read_text().split()[1:3] == ["first", "second"]


def test_a_change_of_model_is_said(scripted, chat):
    assert "another daemon" not in chat.ask("one")
    scripted.model.name = scripted.model.path = "newer"
    assert "so newer answers from here on" in chat.ask("two")
    assert "another daemon" not in chat.ask("three")
