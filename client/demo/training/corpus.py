"""Writes the demo model's training text: prose and conversations, from Jane Austen's novels and from WordNet."""

import argparse
import gzip
import itertools
import json
import random
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

BEGIN, END = "<|begin|>", "<|end|>"
SPECIAL_TOKENS = [BEGIN, END, "<|system|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

NOVELS = "usr/lib/R/site-library/janeaustenr/data/Rdata.rdb"
WORDNET = "usr/share/wordnet"
PASSAGE_CHARACTERS = 2200
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer in plain English.", "Be brief."]
STORY_REQUESTS = ["Tell me a story.", "Write something.", "What happened next?", "Write a paragraph of a novel."]
WORD_QUESTIONS = ['What does "{}" mean?', "What does {} mean?", "Define {}.", "Explain the word {}.", "What is {}?"]


def conversation(turns: list[str]) -> str:
    """Alternating turns, the user's first, as CHAT_TEMPLATE renders them but for the BEGIN that the tokenizer adds."""
    messages = list(zip(itertools.cycle(["user", "assistant"]), turns))
    if random.random() < 0.1:
        messages.insert(0, ("system", random.choice(SYSTEM_PROMPTS)))
    return "".join(f"<|{role}|>{content}{END}" for role, content in messages)


def novels(database: Path) -> Iterator[list[str]]:
    """Each novel's paragraphs. R's database is a run of sized zlib streams, each a serialised vector of lines."""
    rest = database.read_bytes()
    while rest:
        stream = zlib.decompressobj()
        vector = stream.decompress(rest[4:])
        rest = stream.unused_data
        (version,) = struct.unpack_from(">i", vector, 2)
        offset = 14 if version == 2 else 18 + struct.unpack_from(">i", vector, 14)[0]
        _flags, count = struct.unpack_from(">ii", vector, offset)
        offset += 8
        lines = []
        for _ in range(count):
            _flags, size = struct.unpack_from(">ii", vector, offset)
            lines.append(vector[offset + 8 : offset + 8 + size].decode(errors="ignore").strip())
            offset += 8 + size
        paragraphs = (" ".join(block.replace("_", "").split()) for block in "\n".join(lines).split("\n\n"))
        yield [text for text in paragraphs if re.search(r"[a-z].*[.!?,:;\"-]$", text)]


def passages(paragraphs: list[str]) -> Iterator[str]:
    passage: list[str] = []
    for paragraph in paragraphs:
        passage.append(paragraph)
        if sum(map(len, passage)) > PASSAGE_CHARACTERS:
            yield "\n\n".join(passage) + END
            passage = []


def dialogues(paragraphs: list[str]) -> Iterator[str]:
    """Runs of speech with the narrator left out, and now and then a paragraph of narration given on request."""
    for spoken, run in itertools.groupby(paragraphs, key=lambda text: text.startswith('"')):
        if spoken:
            turns = [re.sub(r",$", ".", " ".join(text.split('"')[1::2])) for text in run]
            for first in range(0, len(turns) - 1, 4):
                exchange = turns[first : first + 4]
                if sum(map(len, exchange)) < 1000:
                    yield conversation(exchange[: len(exchange) // 2 * 2])
        elif 200 < len(text := next(run)) < 700:
            yield conversation([random.choice(STORY_REQUESTS), text])


def definitions(folder: Path) -> Iterator[str]:
    """The first sense of each word that WordNet has met in running text."""
    for part in ["noun", "verb", "adj", "adv"]:
        data = (folder / f"data.{part}").read_text().splitlines()
        glosses = {line[:8]: line.partition(" | ")[2].strip() for line in data}
        for line in (folder / f"index.{part}").read_text().splitlines():
            fields = line.split()
            if line.startswith(" ") or not fields[0].isalpha():
                continue
            word, senses = fields[0], int(fields[2])
            if fields[-senses - 1] == "0":
                continue
            gloss = glosses[fields[-senses]]
            meaning = re.split('[;"]', gloss)[0].strip(" :,")
            answer = f'The word "{word}" means {"to " * (part == "verb")}{meaning}.'
            if example := re.search(r'"[^"]+"', gloss):
                answer += f" For example: {example[0]}."
            yield conversation([random.choice(WORD_QUESTIONS).format(word), answer])


def read_documents(path: Path) -> list[str]:
    return json.loads(gzip.decompress(path.read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="where Debian's r-cran-janeaustenr and wordnet-base are unpacked")
    parser.add_argument("corpus", type=Path, help="the file to write: a JSON list of documents, in gzip")
    options = parser.parse_args()
    random.seed(0)
    documents = list(definitions(options.root / WORDNET))
    for paragraphs in novels(options.root / NOVELS):
        documents += [*passages(paragraphs), *dialogues(paragraphs)]
    options.corpus.write_bytes(gzip.compress(json.dumps(documents).encode(), mtime=0))
    print(f"{len(documents):,} documents, {sum(map(len, documents)):,} characters")


if __name__ == "__main__":
    main()
