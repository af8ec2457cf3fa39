"""A conversion that is stopped in any way goes on with the same command, and never replaces what it should not."""

import ctypes
import fcntl
import os
import random
import resource
import shutil
import signal
import struct
import subprocess

import pytest
from conversions import (
    COMMANDS,
    command_line,
    contents,
    convert,
    faulty_disk,
    measure,
    refusal,
    try_convert,
    write_small,
)
from harness import BIN

pytestmark = pytest.mark.sanitizer_every(6)


each_command = pytest.mark.parametrize("name", COMMANDS)
MARKERS = {"cast": "config.json", "megatron": "latest_checkpointed_iteration.txt"}
ROUNDS = int(os.environ.get("KMOE_ROUNDS", "3" if os.environ.get("SANITIZE") else "10"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("source") / "small")


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    """For each command, its files and what it took to write them."""
    outputs = {name: tmp_path_factory.mktemp(name) / "out" for name in COMMANDS}
    reports = {name: measure(COMMANDS[name], source, output) for name, output in outputs.items()}
    return {name: (contents(output), reports[name]) for name, output in outputs.items()}


def stop(name, source, output, at, *flags, fault="kill", **settings):
    """Whether the fault came before the end."""
    result = try_convert(COMMANDS[name], source, output, *flags, env=faulty_disk(fault=fault, fault_at=at, **settings))
    if result.returncode:
        assert result.returncode == (1 if fault == "full" else -signal.SIGKILL), result.stderr
        assert fault != "full" or "No space left on device; free some space" in result.stderr
    return result.returncode != 0


def check_nothing_partial_is_named(name, output, expected):
    named = {path: data for path, data in contents(output).items() if not path.endswith((".partial", ".journal"))}
    assert named.items() <= expected.items()
    assert MARKERS.get(name, max(expected)) not in named or named == expected


@pytest.mark.parametrize("fault", ["kill", "full", "cut"])
@each_command
def test_after_faults_at_any_point_the_bytes_are_the_same(source, unbroken, tmp_path, name, fault):
    expected, report = unbroken[name]
    chance = random.Random(name + fault)
    settings = {"fault": fault} | ({"fault_rebooted": 1} if fault == "cut" else {})
    for number in range(ROUNDS):
        output = tmp_path / str(number)
        # The first and last calls, which make the journal and give the names, get more than their share.
        at = [chance.randint(1, report.calls), chance.randint(1, 16), report.calls - chance.randint(0, 12)][number % 3]
        for _ in range(2):
            if not stop(name, source, output, at, "--threads", chance.randint(1, 4), **settings):
                break
            check_nothing_partial_is_named(name, output, expected)
            at = chance.randint(1, report.calls // 2)
        else:
            measure(COMMANDS[name], source, output, **settings)
        assert contents(output) == expected


@each_command
def test_a_real_limit_on_size_is_explained_and_outlived(source, unbroken, tmp_path, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "File too large" in refusal(COMMANDS[name], source, tmp_path, preexec_fn=limit)
    assert contents(convert(COMMANDS[name], source, tmp_path)) == unbroken[name][0]


@pytest.mark.parametrize("fault", ["kill", "cut"])
@each_command
def test_finished_work_is_not_read_or_written_again(source, unbroken, tmp_path, name, fault):
    expected, report = unbroken[name]
    settings = {"fault": fault} | ({"fault_rebooted": 1} if fault == "cut" else {})
    assert stop(name, source, tmp_path / "out", report.calls * 3 // 4, "--threads", 1, **settings)
    there = sum(map(len, contents(tmp_path / "out").values()))
    again = measure(COMMANDS[name], source, tmp_path / "out", "--log-file", tmp_path / "log", **settings)
    assert contents(tmp_path / "out") == expected
    assert fault == "cut" or again.written + there < 1.1 * report.written
    assert "comparing" not in (tmp_path / "log").read_text()


def alter(path):
    """Changes the signs of 16 weights, and neither the file's size nor its time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    first = 9 + int.from_bytes(data[:8], "little") + 4096
    for at in range(first, first + 32, 2):
        data[at] ^= 0x80
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("place", ["same", "other"])
@each_command
def test_other_weights_with_equal_sizes_and_times_are_noticed(source, unbroken, tmp_path, name, place):
    first, output = shutil.copytree(source, tmp_path / "a/small"), tmp_path / "out"
    assert stop(name, first, output, unbroken[name][1].calls * 3 // 4)
    other = first if place == "same" else shutil.copytree(first, tmp_path / "b/small")
    alter(shard := min(other.glob("*.safetensors")))
    assert f"{shard} has changed" in refusal(COMMANDS[name], other, output)
    convert(COMMANDS[name], other, output, "--overwrite")
    assert unbroken[name][0] != contents(output) == contents(convert(COMMANDS[name], other, tmp_path / "fresh"))


def copy_with_new_times(source, output, tmp_path):
    return shutil.copytree(source, tmp_path / "small", copy_function=shutil.copyfile)


def stamp_by_size_and_time(source, output, tmp_path):
    """As the first release stamped the source's files."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype = ctypes.c_uint64
    [journal] = output.glob("*.journal")
    stats = [path.stat() for path in sorted(source.glob("*.safetensors"))]
    stamps = b"".join(struct.pack("<Q", xxh3(struct.pack("<qq", s.st_size, s.st_mtime_ns), 16)) for s in stats)
    data = journal.read_bytes()
    journal.write_bytes(data[:2048] + stamps + data[2048 + len(stamps) :])
    return source


@pytest.mark.parametrize("change", [copy_with_new_times, stamp_by_size_and_time])
@each_command
def test_the_same_weights_in_unknown_files_are_compared_and_not_written_again(source, unbroken, tmp_path, name, change):
    expected, report = unbroken[name]
    for number, calls in enumerate([report.calls * 5 // 8, report.calls * 6 // 8 + 1, report.calls - 2]):
        output = tmp_path / f"{number}/out"
        assert stop(name, source, output, calls, "--threads", 1)
        log = output.with_name("log")
        again = measure(COMMANDS[name], change(source, output, output.parent), output, "--log-file", log)
        assert contents(output) == expected
        assert "comparing" in log.read_text() and again.written < 0.7 * report.written


@each_command
def test_a_changed_shard_is_noticed_and_only_its_work_is_done_again(source, unbroken, tmp_path, name):
    own, output = shutil.copytree(source, tmp_path / "small"), tmp_path / "out"
    assert stop(name, own, output, unbroken[name][1].calls * 9 // 10)
    shard = sorted(own.glob("*.safetensors"))[3]
    data = bytearray(shard.read_bytes())
    data[-40000::997] = bytes(len(data[-40000::997]))
    shard.write_bytes(data)
    before = contents(output)
    assert f"{shard} has changed" in refusal(COMMANDS[name], own, output)
    assert contents(output) == before
    again = measure(COMMANDS[name], own, output, "--overwrite")
    assert unbroken[name][0] != contents(output) == contents(convert(COMMANDS[name], own, tmp_path / "fresh"))
    assert again.written < 0.85 * unbroken[name][1].written


@pytest.mark.parametrize(
    ("name", "flags", "settings", "words"),
    [
        (
            "quantize",
            ["--quant-method", "int8"],
            {},
            'begun as "quantize --quant-method Q4_K_M --split-max-size 614400"',
        ),
        ("megatron", ["--mla-mm-split"], {}, "--target-pipeline-parallel-size 2 --moe-grouped-gemm --qlora-nf4"),
        ("quantize", [], {"rope_theta": 5000}, "the source has changed"),
        ("cast", [], {"rope_theta": 5000}, "the source has changed"),
    ],
)
def test_other_options_or_settings_are_noticed(source, unbroken, tmp_path, name, flags, settings, words):
    output, other = tmp_path / "out", write_small(tmp_path / "small", settings=settings)
    assert stop(name, source, output, unbroken[name][1].calls * 3 // 4)
    before = contents(output)
    assert words in refusal(COMMANDS[name], other, output, *flags)
    assert contents(output) == before
    convert(COMMANDS[name], other, output, *flags, "--overwrite")
    assert contents(output) == contents(convert(COMMANDS[name], other, tmp_path / "fresh", *flags))


@pytest.mark.parametrize("harm", ["removed", "cut short", "journal removed"])
@each_command
def test_partial_files_that_were_harmed_are_written_again(source, unbroken, tmp_path, name, harm):
    assert stop(name, source, tmp_path, unbroken[name][1].calls * 3 // 4)
    for path in tmp_path.rglob("*.journal" if "journal" in harm else "*.partial"):
        if "removed" in harm:
            path.unlink()
        else:
            os.truncate(path, path.stat().st_size // 2)
    assert contents(convert(COMMANDS[name], source, tmp_path)) == unbroken[name][0]


def test_a_journal_of_a_later_version_is_left_alone(source, unbroken, tmp_path):
    assert stop("cast", source, tmp_path, 100)
    with open(tmp_path / "kmoe-convert.journal", "r+b") as journal:
        assert journal.read(32) == b"kmoe-convert journal\n\0\0\0\1" + bytes(7)
        journal.seek(24)
        journal.write(b"\2")
    assert "later version" in refusal("cast", source, tmp_path)
    assert contents(convert("cast", source, tmp_path, "--overwrite")) == unbroken["cast"][0]


def test_two_runs_do_not_share_an_output(source, tmp_path):
    assert stop("cast", source, tmp_path, 100)
    with open(tmp_path / "kmoe-convert.journal") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        assert "another kmoe-convert" in refusal("cast", source, tmp_path, "--overwrite")


@each_command
def test_finished_output_is_replaced_only_when_asked(source, unbroken, tmp_path, name):
    """The earlier output has other files, which must go. It stays whole until the new one is written."""
    earlier = {"quantize": ["quantize"], "megatron": ["megatron", "--target-expert-parallel-size", 2], "cast": ["cast"]}
    output = convert(earlier[name], source, tmp_path / "a [b]*")
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    assert "--overwrite" in refusal(COMMANDS[name], source, output)
    assert contents(output) == before
    assert stop(name, source, output, unbroken[name][1].calls // 2, "--overwrite")
    assert before.items() <= contents(output).items()
    assert "--overwrite" in refusal(COMMANDS[name], source, output)
    convert(COMMANDS[name], source, output, "--overwrite")
    assert contents(output) == unbroken[name][0] | {"notes.txt": b"mine"}
    assert all(any(path.iterdir()) for path in output.rglob("*") if path.is_dir())


def test_the_source_is_never_replaced(source):
    before = contents(source)
    assert "a file of the source" in refusal("cast", source, source, "--overwrite")
    assert contents(source) == before


@each_command
def test_too_small_a_disk_is_refused_before_anything_is_written(source, tmp_path, name):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=200k none "$0" && { "$@"; ls -A "$0"; }', tmp_path]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    command = [*mount, BIN / "kmoe-convert", *command_line(COMMANDS[name], source, tmp_path / "a/b")]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert "which has 200.0 KiB free" in result.stderr
    assert not result.stdout
