"""What the daemon says of the files that it serves."""

import contextlib
import os
import shutil

import pytest
from harness import ONE_CORE, load_case
from keeper import Keeper


def stamps(folder):
    stats = {str(path): path.stat() for path in folder.iterdir()}
    return {path: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}


def told(model):
    assert len({file.path for file in model.files}) == len(model.files)
    return {file.path: (file.size, file.inode, file.modified_ns, file.changed_ns) for file in model.files}


@pytest.fixture
def folder(tmp_path):
    unread = shutil.ignore_patterns("case.json", "logits.npy")
    return shutil.copytree(load_case("llama").model, tmp_path / "model", ignore=unread)


def test_each_file_is_told_as_it_was_when_opened(start_daemon, folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "generation_config.json").write_text("{}")
    before = stamps(folder)
    monkeypatch.chdir(folder.parent)
    client = start_daemon(folder.name, *ONE_CORE).client
    for path in before:
        os.utime(path, (1, 1))
    assert told(client.status().model) == told(client.call(describe={})[0].model) == before


def test_adopted_weights_are_told_with_the_files_of_this_start(start_daemon, folder, private_home):
    with contextlib.closing(Keeper(private_home / "notices", start_daemon)) as keeper:
        assert keeper.start(folder, *ONE_CORE).stop() == 0
        os.utime(folder / "tokenizer.json", (1, 1))
        status = keeper.start(folder, *ONE_CORE).client.status()
    assert status.load.adopted
    assert told(status.model) == stamps(folder)
