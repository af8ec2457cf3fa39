"""The kmoe command and libkmoe, as people and programs use them."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from harness import BIN, MODELS, PATIENCE, ROOT, load_case, run, wait_until
from noise_model import write_noise_model
from vocabularies import detokenize, output_of, tokenize

CASE = load_case("llama")
PROMPT = "def größe(x):\n    return '你好 🙂'\n"
CONTEXT = 192


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(CASE.model, "--gpus", 0, "--ctx", CONTEXT)


def json_of(daemon, *arguments, **keywords):
    return json.loads(output_of(daemon, *arguments, "--json", **keywords))


def listed(ids):
    return ",".join(map(str, ids))


def test_text_ids_and_json_tell_the_same_reply(daemon):
    ids = tokenize(daemon, PROMPT)
    expected = daemon.client.generate_ids(ids, 40, temperature=1, seed=7)
    text = detokenize(daemon, expected, "--no-special")
    flags = ["--max-tokens", 40, "--ignore-eos", "--seed", 7]
    reply = json_of(daemon, "generate", PROMPT, *flags)
    assert (reply["tokens"], reply["text"], reply["finish_reason"]) == (expected, text, "length")
    assert reply["prompt_tokens"] == len(ids)
    assert output_of(daemon, "generate", PROMPT, *flags).decode() == text
    assert output_of(daemon, "generate", "--tokens", listed(ids), *flags).decode() == text
    assert list(map(int, output_of(daemon, "generate", PROMPT, *flags, "--ids").split())) == expected


@pytest.mark.parametrize(
    ("flags", "sampling"),
    [
        ("--temperature 2", {"temperature": 2}),
        ("--top-k 3", {"top_k": 3}),
        ("--top-p 0.3", {"top_p": 0.3}),
        ("--top-p 0", {"temperature": 0}),
        ("--min-p 0.5", {"min_p": 0.5}),
        ("--repetition-penalty 0.2", {"repetition_penalty": 0.2}),
        ("--presence-penalty -3", {"presence_penalty": -3}),
        ("--frequency-penalty -3", {"frequency_penalty": -3}),
        ("--logit-bias 9=6 --logit-bias 8=6", {"logit_bias": [{"id": 9, "bias": 6}, {"id": 8, "bias": 6}]}),
    ],
)
def test_each_sampler_flag_reaches_the_sampler(daemon, flags, sampling):
    plain = {"temperature": 1, "seed": 3}
    got = json_of(daemon, "generate", "--tokens", "5,6", "-n", 40, "--ignore-eos", "--seed", 3, *flags.split())[
        "tokens"
    ]
    assert got == daemon.client.generate_ids([5, 6], 40, **plain | sampling)
    assert got != daemon.client.generate_ids([5, 6], 40, **plain)


def test_each_eos_id_ends_the_reply_and_none_shows(start_daemon, tmp_path):
    model = shutil.copytree(CASE.model, tmp_path / "model", copy_function=shutil.copyfile)
    (model / "generation_config.json").write_text('{"eos_token_id": [0, 50]}')
    daemon = start_daemon(model, "--gpus", 0, "--ctx", CONTEXT)
    for eos in (0, 50, *tokenize(daemon, "<|im_end|>")):
        reply = json_of(daemon, "generate", "a", "-n", 5, "--logit-bias", f"{eos}=1000")
        assert (reply["tokens"], reply["text"], reply["finish_reason"]) == ([], "", "stop")
    flags = ["generate", "a", "-n", 2, "--logit-bias", "0=1000", "--ignore-eos"]
    assert output_of(daemon, *flags) == b""
    assert output_of(daemon, *flags, "--special") == b"<|endoftext|>" * 2
    assert json_of(daemon, *flags, "--stop-ids", "7,0")["finish_reason"] == "stop"


def test_a_character_cut_by_the_limit_is_valid_text(daemon):
    lead = tokenize(daemon, "🙂")[0]
    flags = ["generate", "a", "-n", 1, "--logit-bias", f"{lead}=1000"]
    assert output_of(daemon, *flags).decode() == json_of(daemon, *flags)["text"] == "\ufffd"


def test_a_literal_prompt_keeps_a_control_name_as_text(daemon):
    flags = ["generate", "<|im_end|>", "-n", 1]
    assert json_of(daemon, *flags)["prompt_tokens"] == 1
    assert json_of(daemon, *flags, "--literal")["prompt_tokens"] == len(tokenize(daemon, "<|im_end|>", "--literal")) > 1


def test_ids_need_no_tokenizer(daemon, start_daemon, tmp_path):
    output_of(daemon, "generate", "--tokens", 5, "-n", 1, "--ids", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert not list(tmp_path.iterdir())
    bare = start_daemon(write_noise_model(tmp_path), "--gpus", 0, "--ctx", 64)
    expected = bare.client.generate_ids([5], 4)
    assert list(map(int, output_of(bare, "generate", "--tokens", 5, "-n", 4).split())) == expected
    assert json_of(bare, "generate", "--tokens", 5, "-n", 4)["tokens"] == expected
    result = bare.kmoe("generate", "text")
    assert result.returncode == 1
    assert "no tokenizer" in result.stderr


@pytest.fixture
def endless(start_daemon, tmp_path):
    """A daemon, and a kmoe that is in the middle of a reply that would never end."""
    daemon = start_daemon(write_noise_model(tmp_path), "--gpus", 0, "--ctx", 1 << 20)
    with subprocess.Popen(
        daemon.command("generate", "--tokens", 1, "--ids"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline()
        yield daemon, process
        process.kill()


def test_ctrl_c_cancels_the_request(endless):
    daemon, process = endless
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE)[1] == b""
    assert process.returncode == -signal.SIGINT
    wait_until(lambda: daemon.client.status().queue.finished == 1)
    assert daemon.client.status().cache.used_tokens == 0


def test_a_daemon_that_dies_in_mid_reply_is_reported(endless):
    daemon, process = endless
    daemon.process.kill()
    daemon.wait()
    assert b"went away before it finished" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1


@pytest.mark.parametrize(
    "command", ["status", "generate a", "tokenize", "detokenize", "perplexity", "wait --timeout 0"]
)
def test_with_no_daemon_the_error_says_how_to_start_one(private_home, command):
    result = run("kmoe", "--connect", f"ipc://{private_home}/absent.sock", *command.split(), input="")
    assert (result.returncode, result.stdout) == (1, "")
    assert 'start one with "kmoed --model PATH' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["generate"], 2, "needs a prompt"),
        (["generate", "a", "--tokens", 1], 2, "just one prompt"),
        (["generate", "two", "words"], 2, "put quotes around"),
        (["generate", ""], 2, "the prompt is empty"),
        (["generate", "a", "--temperature", -1], 2, "--temperature"),
        (["generate", "a", "--logit-bias", "5"], 2, "ID=BIAS"),
        (["generate", "--tokens", "1,,2"], 2, "an id is missing before item 2"),
        (["generate", "--tokens", "1,-2"], 2, 'item 2, "-2"'),
        (["generate", "--tokens", "[1, 2"], 2, "no closing bracket"),
        (["generate", "--file", "absent.txt"], 1, "cannot open absent.txt"),
        (["generate", "~" * (CONTEXT + 1)], 1, str(CONTEXT + 1)),
        (["detokenize", "1.5"], 2, '"1.5"'),
        (["perplexity", "--tokens", 5], 1, "at least 2 tokens"),
        (["talk"], 2, 'unknown command "talk"'),
    ],
)
def test_mistakes_are_explained(daemon, arguments, status, complaint):
    result = daemon.kmoe(*arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert complaint in result.stderr


@pytest.mark.parametrize(
    "saved", [b"40,41,42", b"[40, 41, 42]\n", b"\xef\xbb\xbf40\r\n41\r\n42\r\n\r\n", b" 40\t41,\xc2\xa042,\n"]
)
def test_lists_of_ids_as_people_save_them(daemon, tmp_path, saved):
    (tmp_path / "ids").write_bytes(saved)
    assert output_of(daemon, "detokenize", f"@{tmp_path}/ids") == b"FGH"


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_text_file_from_another_system_gives_the_same(daemon, tmp_path, line_end):
    (tmp_path / "text").write_bytes(PROMPT.replace("\n", line_end).encode("utf-8-sig"))
    assert json_of(daemon, "perplexity", tmp_path / "text") == json_of(daemon, "perplexity", stdin=PROMPT.encode())
    reply = json_of(daemon, "generate", "--file", tmp_path / "text", "-n", 8, "--ignore-eos")
    assert reply["tokens"] == daemon.client.generate_ids(tokenize(daemon, PROMPT), 8)


@pytest.mark.parametrize(
    ("encoding", "complaint"), [("utf-16", "is UTF-16"), ("cp1252", "not UTF-8: line 2 has the byte 0xe9")]
)
def test_another_encoding_is_named(daemon, encoding, complaint):
    result = daemon.kmoe("tokenize", input="one\ncafé".encode(encoding), text=False)
    assert result.returncode == 1
    assert complaint in result.stderr.decode()


def losses(logits, ids):
    logits = logits[:-1].astype(np.float64)
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]]


def test_perplexity_is_that_of_transformers(daemon):
    result = json_of(daemon, "perplexity", "--tokens", listed(CASE.tokens))
    assert result["perplexity"] == pytest.approx(np.exp(losses(CASE.logits, CASE.tokens).mean()), rel=0.01)
    assert (result["scored_tokens"], result["windows"]) == (len(CASE.tokens) - 1, 1)


def test_perplexity_scores_each_token_once_and_starts_each_window_with_bos(start_daemon, tmp_path):
    model = shutil.copytree(MODELS / "llama", tmp_path / "model", copy_function=shutil.copyfile)
    (model / "tokenizer_config.json").write_text('{"bos_token": "<|endoftext|>", "add_bos_token": true}')
    daemon = start_daemon(model, "--gpus", 0, "--ctx", 6)
    text = "0123456789"
    bos, *ids = tokenize(daemon, text)
    assert len(ids) == 10
    windows = [([bos, *ids[:5]], 0), ([bos, *ids[4:9]], 1), ([bos, *ids[8:]], 1)]
    expected = np.concatenate([losses(daemon.client.logits(w), w)[skipped:] for w, skipped in windows])
    result = json_of(daemon, "perplexity", stdin=text.encode())
    assert (result["scored_tokens"], result["windows"]) == (10, 3)
    assert result["loss"] == pytest.approx(expected.mean(), rel=1e-4)


def test_the_c_example_builds_with_pkg_config_and_prints_the_reply(daemon, tmp_path):
    library = BIN.parent / "lib"
    env = {**os.environ, "PKG_CONFIG_PATH": str(library / "pkgconfig"), "LD_LIBRARY_PATH": str(library)}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "kmoe"], env=env, text=True).split()
    if sanitizers := os.environ.get("SANITIZE"):
        flags.append(f"-fsanitize={sanitizers}")
    source = ROOT / "client/examples/example_client.c"
    subprocess.run(["cc", "-std=c11", "-Wall", "-Werror", source, "-o", tmp_path / "example", *flags], check=True)
    printed = subprocess.check_output([tmp_path / "example", PROMPT, daemon.endpoint], env=env, timeout=PATIENCE)
    assert len(printed) > 1
    assert printed == output_of(daemon, "generate", PROMPT, "-n", 64) + b"\n"
