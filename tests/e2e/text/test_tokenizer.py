"""From a model's tokenizer files, through the daemon, to the ids and text that kmoe prints.

What a tokenizer.json should give is what Hugging Face's tokenizers 0.23 gives.
"""

import json
import os
import random
import resource
import shutil

import pytest
from harness import MODELS
from vocabularies import (
    BYTE_TOKENS,
    LETTERS,
    added,
    all_merges,
    detokenize,
    spell,
    substrings,
    tokenize,
    write_gguf_vocabulary,
    write_json_vocabulary,
)

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
ADD_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}


@pytest.fixture
def serve(start_daemon):
    return lambda path: start_daemon(path, "--vocab-only")


@pytest.fixture
def pieces(serve, tmp_path):
    """pieces(text, ...) writes a tokenizer.json, and returns the spellings of the text's tokens."""

    def run(text, tokens, **fields):
        names = write_json_vocabulary(tmp_path, tokens, **fields)
        return [names[i] for i in tokenize(serve(tmp_path), text)]

    return run


def split(behavior, pattern="-", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def metaspace(scheme, cut=True):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": cut}


@pytest.mark.parametrize(
    ("step", "text", "expected"),
    [
        (split("Isolated"), "-a--b-", "-|a|-|-|b|-"),
        (split("Removed"), "-a--b-", "a|b"),
        (split("MergedWithPrevious"), "-a--b-", "-|a-|-|b-"),
        (split("MergedWithNext"), "-a--b-", "-a|-|-b|-"),
        (split("Contiguous"), "-a--b-", "-|a|--|b|-"),
        (split("Removed", invert=True), "-a--b-", "-|-|-|-"),
        (split("Isolated", "b*"), "你好bba", "你|好|bb|a"),
        (split("Isolated", r"[\p{L}&&[^\p{Han}]]+"), "ab你好cd", "ab|你好|cd"),
        (split("Isolated", r"\s+$"), "a  b \n c  ", "a  b| |\n c|  "),
        (split("Isolated") | {"pattern": {"String": "."}}, "ab.c", "ab|.|c"),
        ({"type": "Digits", "individual_digits": True}, "a12b", "a|1|2|b"),
        ({"type": "Digits", "individual_digits": False}, "a12b", "a|12|b"),
        ({"type": "Punctuation"}, "a+b。c", "a|+|b|。|c"),
        (metaspace("always"), "a b<x>c", "▁a|▁b|<x>|▁c"),
        (metaspace("first", cut=False), "a b<x>c", "▁a▁b|<x>|c"),
        (metaspace("never"), "a b", "a|▁b"),
    ],
)
def test_pre_tokenizers(pieces, step, text, expected):
    tokens = substrings("▁" + "▁".join([text, text.replace(" ", "▁"), "c"]))
    assert "|".join(pieces(text, tokens, pre_tokenizer=step, added_tokens=[added("<x>")])) == expected


@pytest.mark.parametrize(
    ("form", "expected"), [("NFC", "ééﬁ"), ("NFD", "e\u0301e\u0301ﬁ"), ("NFKC", "ééfi"), ("NFKD", "e\u0301e\u0301fi")]
)
def test_normal_forms(pieces, form, expected):
    assert "".join(pieces("e\u0301éﬁ", list("e\u0301éﬁfi"), normalizer={"type": form})) == expected


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        ([added("ab"), added("abc"), added("bcab")], "abcab", "abc|ab"),
        ([added("b", lstrip=True)], "a \u3000b c", "a|b| |c"),
        ([added("b", rstrip=True)], "a b\u3000 c", "a| |b|c"),
        ([added("ab", single_word=True)], "éab abc ab", "é|a|b| |a|b|c| |ab"),
        ([added("éa", normalized=True), added("éb")], "e\u0301ae\u0301b", "éa|é|b"),
    ],
)
def test_added_tokens(pieces, tokens, text, expected):
    assert "|".join(pieces(text, list("abcé \u3000"), added_tokens=tokens, normalizer={"type": "NFC"})) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({}, "ab"),
        ({"unk_token": "?"}, "a|?|?|b"),
        ({"unk_token": "?", "fuse_unk": True}, "a|?|b"),
        ({"unk_token": "?", "byte_fallback": True}, "a|<0xC3>|<0xA9>|<0x7A>|b"),
    ],
)
def test_characters_without_a_token(pieces, model, expected):
    assert "|".join(pieces("aézb", ["?", "a", "b", "ab", *BYTE_TOKENS], model=model)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"merges": [["b", "c"], ["a", "b"]]}, ["a", "bc"]),
        ({"merges": ["b c", "a b"]}, ["a", "bc"]),
        ({"merges": ["a b", "b c"]}, ["ab", "c"]),
        ({"merges": [], "model": {"ignore_merges": True}}, ["abc"]),
    ],
)
def test_merges(pieces, fields, expected):
    assert pieces("abc", ["a", "b", "c", "ab", "bc", "abc"], **fields) == expected


def test_a_token_may_hold_nul(pieces):
    assert pieces("a\0b\0c", ["a", "b", "c", "\0", "\0b", "\0c"]) == ["a", "\0b", "\0c"]


SAMPLE = "I'LL  aB's 1234\n\n你好a.b"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", "I|'|LL| | aB|'s| 1234|\n|\n|你好a|.|b"),
        ("smollm", "I|'|LL| | aB|'s| |1|2|3|4|\n|\n|你好a|.|b"),
        ("refact", "I|'|LL| | aB|'s| |1|2|3|4|\n|\n|你好a|.|b"),
        ("llama-bpe", "I|'LL| | aB|'s| |123|4|\n\n|你好a|.b"),
        ("qwen2", "I|'LL| | aB|'s| |1|2|3|4|\n\n|你好a|.b"),
        ("deepseek-llm", "I|'|LL| | aB|'|s| |1|2|3|4|\n|\n|你好|a|.|b"),
        ("deepseek-coder", "I|'|LL| | aB|'|s| |1|2|3|4|\n|\n|你好|a|.|b"),
        ("deepseek-v3", "I|'LL| | aB|'s| |123|4|\n\n|你好|a|.b"),
        ("joyai-llm", "I|'LL| | aB|'s| |123|4|\n\n|你好|a|.b"),
        ("kanana2", "I'LL| | a|B's| |123|4|\n\n|你好a|.b"),
        ("megrez", "I|'LL| | aB|'s| |1|2|3|4|\n\n|你好a|.b"),
        ("tekken-num3", "I|'LL| | a|B|'s| |1|234|\n\n|你好a|.b"),
        ("minicpm5", "I|'LL| | aB|'s| |123|4|\n\n|你好a|.b"),
        ("youtu", "I'LL| | a|B's| |1|2|3|4|\n\n|你好|a|.b"),
        ("seed-coder", "I|'LL| | aB|'s| |1|2|3|4|\n\n|你好a|.b"),
        ("ufakzeka", "I|'LL| | aB|'s| |1|2|3|4|\n\n|你好a|.b"),
        ("poro-chat", "I'LL| | aB's| 1234|\n\n|你好a|.|b"),
        ("viking", "I'LL| | aB's| |1|2|3|4|\n\n|你好a|.|b"),
        ("falcon", "I|'|LL| | aB|'|s| |123|4|\n|\n|你好a|.|b"),
        ("gpt-4o", "I'LL| | a|B's| |123|4|\n\n|你好a|.b"),
        ("kimi-k2", "I'LL| | a|B's| |123|4|\n\n|你好|a|.b"),
        ("tekken", "I|'LL| | a|B|'s| |1|2|3|4|\n\n|你好a|.b"),
    ],
)
def test_the_pre_tokenizers_that_gguf_names(serve, tmp_path, name, expected):
    tokens = substrings(spell(SAMPLE))
    merges = [" ".join(pair) for pair in all_merges(tokens)]
    daemon = serve(write_gguf_vocabulary(tmp_path / "v.gguf", model="gpt2", pre=name, tokens=tokens, merges=merges))
    assert [tokens[i] for i in tokenize(daemon, SAMPLE)] == [spell(word) for word in expected.split("|")]


WORDS = ["▁", "a", "b", "ab", "▁a", "▁ab", "aa", "aaaa", "▁▁"]
SENTENCEPIECE = ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *WORDS]


@pytest.fixture(scope="module", params=["gguf", "json"])
def sentencepiece(request, start_module_daemon, tmp_path_factory):
    """One vocabulary in the manner of Llama 2's, in each kind of file."""
    path = tmp_path_factory.mktemp("sentencepiece")
    if request.param == "gguf":
        types = [2, 3, 3] + [6] * 256 + [1] * len(WORDS)
        scores = [-float(i) for i in range(len(types))]
        path = write_gguf_vocabulary(
            path / "v.gguf", model="llama", tokens=SENTENCEPIECE, token_type=types, scores=scores
        )
    else:
        mark = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        unmark = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]
        write_json_vocabulary(
            path,
            SENTENCEPIECE,
            added_tokens=[added(name, special=True) for name in SENTENCEPIECE[:3]],
            model={"unk_token": "<unk>", "byte_fallback": True},
            normalizer={"type": "Sequence", "normalizers": mark},
            decoder={"type": "Sequence", "decoders": unmark},
            post_processor=ADD_BOS,
        )
    return start_module_daemon(path, "--vocab-only")


def test_sentencepiece(sentencepiece):
    ids = tokenize(sentencepiece, "ab é a")
    assert [SENTENCEPIECE[i] for i in ids] == ["<s>", "▁ab", "▁", "<0xC3>", "<0xA9>", "▁a"]
    assert tokenize(sentencepiece, "ab é a", "--no-special") == ids[1:]
    assert detokenize(sentencepiece, ids) == "<s> ab é a"
    assert detokenize(sentencepiece, ids, "--no-special") == "ab é a"
    assert tokenize(sentencepiece, "") == [1]


def test_sentencepiece_that_ranks_by_merges(serve, tmp_path):
    """As Gemma 4's GGUF files have it: the scores are all alike, and the first files ask for no BOS."""
    marks = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>", "<|tool_response>"]
    words = ["a", "b", "▁", "ab", "ba", "▁a", "\n", "\n\n", "</s>"]
    tokens = marks + words + BYTE_TOKENS
    keys = {
        "tokens": tokens,
        "token_type": [3] * 5 + [4] + [1] * len(words) + [6] * 256,
        "scores": [-1e3] * len(tokens),
    }
    keys |= {"merges": ["\n \n", "b a", "a b", "▁ a"], "bos_token_id": 2, "eos_token_id": 4, "add_bos_token": False}
    daemon = serve(write_gguf_vocabulary(tmp_path / "v.gguf", model="gemma4", **keys))
    ids = tokenize(daemon, "aba a\n\né<turn|>")
    assert [tokens[i] for i in ids] == ["<bos>", "a", "ba", "▁a", "\n\n", "<0xC3>", "<0xA9>", "<turn|>"]
    assert detokenize(daemon, tokenize(daemon, " ab"), "--no-special") == " ab"
    assert sorted(daemon.client.status().model.eos_ids) == [1, 4, 5]


def test_a_text_that_starts_with_bos_gets_no_second(sentencepiece):
    assert tokenize(sentencepiece, "<s>ab") == tokenize(sentencepiece, "ab") == [1, SENTENCEPIECE.index("▁ab")]


def test_a_bos_that_only_the_configuration_asks_for(pieces):
    config = {"bos_token": {"content": "<s>"}, "add_bos_token": True}
    assert pieces("a", ["a", "<s>"], config=config) == ["<s>", "a"]


def random_text(seed):
    rng = random.Random(seed)
    parts = ["a", "b", " ", "  ", "\n", "\r\n", "\t", "\0", "é", "你好", "🙂", "12", "'s", "<", "\U0010fffd"]
    return "".join(rng.choices(parts, k=3000))


def test_sentencepiece_gives_any_text_back(sentencepiece):
    assert detokenize(sentencepiece, tokenize(sentencepiece, random_text(0)), "--no-special") == random_text(0)


def test_byte_level_gives_any_text_back(serve):
    daemon = serve(MODELS / "llama")
    assert detokenize(daemon, tokenize(daemon, random_text(1))) == random_text(1)


# Were the time to grow with the square of the length, these would run for hours.
LONG = 1 << 19


def test_a_long_run_in_sentencepiece(sentencepiece):
    expected = [SENTENCEPIECE.index("▁a")] + [SENTENCEPIECE.index("aaaa")] * (LONG // 4)
    assert tokenize(sentencepiece, "a" * (LONG + 1), "--no-special") == expected


@pytest.mark.parametrize("name", ["qwen2", "deepseek-llm", "gpt-4o"])
def test_long_runs_in_byte_level(serve, tmp_path, name):
    tokens = ["A", "AA", "Ġ", "ĠĠ", "1"]
    merges = ["A A", "Ġ Ġ"]
    daemon = serve(write_gguf_vocabulary(tmp_path / "v.gguf", model="gpt2", pre=name, tokens=tokens, merges=merges))
    ids = tokenize(daemon, "A" * LONG + " " * (LONG + 1) + "1")
    assert ids == [1] * (LONG // 2) + [3] * (LONG // 2) + [2, 4]


def test_literal_text_never_becomes_a_control_token(serve, tmp_path):
    """Not even where merges spell one, or where the file does not call it special."""
    tokens = substrings("<|end|>") + ["t"]
    marks = [added("<|end|>", special=True), added("<|d|>"), added("<t>")]
    names = write_json_vocabulary(tmp_path, tokens, added_tokens=marks, model={"ignore_merges": True})
    daemon = serve(tmp_path)
    for name in ("<|end|>", "<|d|>"):
        assert tokenize(daemon, name) == [names.index(name)]
        literal = tokenize(daemon, name, "--literal")
        assert names.index(name) not in literal
        assert detokenize(daemon, literal, "--no-special") == name
    assert tokenize(daemon, "<t>", "--literal") == [names.index("<t>")]


def test_broken_characters_and_unknown_ids_decode_to_valid_text(serve, tmp_path):
    write_json_vocabulary(tmp_path, [LETTERS[i] for i in range(256)], pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)
    daemon = serve(tmp_path)
    rng = random.Random(2)
    data = bytes(rng.choices(b"a\x80\x90\xa0\xbf\xc0\xc3\xe0\xe4\xed\xf0\xf4\xff", k=5000)) + "🙂".encode()[:3]
    assert detokenize(daemon, list(data)) == data.decode(errors="replace")
    assert detokenize(daemon, [0xC3, 256, 10**9, 0xA9]) == "é"


def test_a_template_is_the_same_from_either_file(serve, tmp_path):
    write_json_vocabulary(tmp_path / "config", ["a"], config={"chat_template": "{{ a }}\n"})
    write_json_vocabulary(tmp_path / "file", ["a"])
    (tmp_path / "file/chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ a }}\r\n")
    for name in ("config", "file"):
        [template] = serve(tmp_path / name).client.call(describe={})[0].tokenizer.chat_templates
        assert (template.name, template.source) == ("default", "{{ a }}\n")


DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model": {"type": "Unigram"}}, '"Unigram"'),
        ({"normalizer": {"type": "Lowercase"}}, 'normalizer "Lowercase"'),
        ({"pre_tokenizer": {"type": "BertPreTokenizer"}}, '"BertPreTokenizer"'),
        ({"merges": ["a z"]}, 'the merge of "a" and "z"'),
    ],
)
def test_a_tokenizer_with_an_unknown_part_is_refused_at_start(start_daemon, tmp_path, fields, complaint):
    write_json_vocabulary(tmp_path, ["a", "b"], **fields)
    daemon = start_daemon(tmp_path, "--vocab-only", wait=False)
    assert daemon.wait() == 1
    assert complaint in daemon.log


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"pre_tokenizer": split("Isolated", "(a")}, 'cannot compile the pattern "(a"'),
        ({"pre_tokenizer": split("Isolated", "(a|aa)+$")}, "backtracks too much"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 60}}, "too long"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_named_and_ids_still_work(start_daemon, tmp_path, fields, complaint):
    write_json_vocabulary(tmp_path, ["a", "b"], **fields)
    shutil.copyfile(MODELS / "llama/model.safetensors", tmp_path / "model.safetensors")
    daemon = start_daemon(tmp_path, "--gpus", 0, "--ctx", 64)
    result = daemon.kmoe("tokenize", "a" * 100 + "b")
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
    assert len(daemon.kmoe("generate", "--tokens", 5, "-n", 3, "--ignore-eos", "--ids").stdout.split()) == 3


def test_an_unknown_pre_tokenizer_is_refused_by_name(start_daemon, tmp_path):
    path = write_gguf_vocabulary(tmp_path / "v.gguf", model="gpt2", pre="novel", tokens=["a"])
    daemon = start_daemon(path, "--vocab-only", wait=False)
    assert daemon.wait() == 1
    assert 'pre-tokenizer "novel"' in daemon.log


def test_the_cache_is_used_repaired_and_not_needed(serve, tmp_path):
    write_json_vocabulary(tmp_path / "one", ["a", "b"])
    write_json_vocabulary(tmp_path / "other", ["b", "a"])
    daemon, env = serve(tmp_path / "one"), {"XDG_CACHE_HOME": str(tmp_path / "new/cache")}
    assert tokenize(daemon, "a", env=env) == [0]
    [file] = (tmp_path / "new/cache/kmoe/tokenizers").iterdir()
    assert file.name == json.loads(daemon.kmoe("status", "--json").stdout)["model"]["tokenizer_hash"]
    whole = file.read_bytes()
    os.utime(file, (0, 0))
    assert tokenize(daemon, "a", env=env) == [0]
    assert file.stat().st_mtime == 0
    for damaged in (whole.replace(b"ab", b"ba"), whole[:-1], b""):
        file.write_bytes(damaged)
        assert tokenize(daemon, "a", env=env) == [0]
        assert file.read_bytes() == whole
    assert tokenize(serve(tmp_path / "other"), "a", env=env) == [1]
    assert tokenize(daemon, "a", env={"XDG_CACHE_HOME": str(file)}) == [0]


def test_a_full_disk_leaves_no_file_in_the_cache(serve, tmp_path):
    def fail_on_writing():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    write_json_vocabulary(tmp_path / "one", ["a", "b"])
    daemon, env = serve(tmp_path / "one"), {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert daemon.kmoe("tokenize", "a", env=env, preexec_fn=fail_on_writing).returncode == 0
    assert not list((tmp_path / "cache/kmoe/tokenizers").iterdir())
    assert tokenize(daemon, "a", env=env) == [0]
    [file] = (tmp_path / "cache/kmoe/tokenizers").iterdir()
    assert file.stat().st_size > 0
