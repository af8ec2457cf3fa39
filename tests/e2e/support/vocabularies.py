"""Writes small tokenizers, as tokenizer.json or GGUF, and reads what kmoe makes of a text."""

import json
import shutil

from harness import MODELS
from model_files import write_gguf

PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
LETTERS = {byte: chr(byte) for byte in PRINTABLE} | {byte: chr(0x100 + i) for i, byte in enumerate(OTHERS)}
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def spell(text):
    """As a byte-level vocabulary writes it."""
    return "".join(LETTERS[byte] for byte in text.encode())


def substrings(text):
    """With these as its tokens and every merge, BPE joins each word of `text` whole, and so shows the words."""
    found = {text[start:end] for start in range(len(text)) for end in range(start + 1, len(text) + 1)}
    return sorted(found, key=lambda token: (len(token), token))


def all_merges(tokens):
    known = set(tokens)
    return [[t[:cut], t[cut:]] for t in tokens for cut in range(1, len(t)) if t[:cut] in known and t[cut:] in known]


def added(content, **flags):
    names = ("special", "normalized", "lstrip", "rstrip", "single_word")
    return {"content": content, **dict.fromkeys(names, False), **flags}


def write_json_vocabulary(folder, tokens, merges=None, added_tokens=(), model=None, config=None, **parts):
    """Returns every token's spelling, by id."""
    folder.mkdir(exist_ok=True)
    names = list(dict.fromkeys([*tokens, *(token["content"] for token in added_tokens)]))
    tokenizer = {
        "added_tokens": [{"id": names.index(token["content"]), **token} for token in added_tokens],
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": all_merges(tokens) if merges is None else merges,
            **(model or {}),
        },
        **parts,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config or {}))
    shutil.copyfile(MODELS / "llama/config.json", folder / "config.json")
    return names


def write_gguf_vocabulary(path, others=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return write_gguf(path, {"general.architecture": "llama", **metadata, **(others or {})}, {})


def output_of(daemon, *arguments, stdin=b"", **keywords):
    """The bytes that a command prints, which must succeed."""
    result = daemon.kmoe(*arguments, input=stdin, text=False, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout


def tokenize(daemon, text, *flags, **keywords):
    return json.loads(output_of(daemon, "tokenize", *flags, stdin=text.encode(), **keywords))


def detokenize(daemon, ids, *flags):
    return output_of(daemon, "detokenize", *flags, stdin=json.dumps(ids).encode()).decode()
