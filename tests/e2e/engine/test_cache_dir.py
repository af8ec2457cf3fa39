"""--cache-dir: conversations outlast the daemon, and nothing that happens to the folder changes an answer."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import FORBID, ONE_CORE, ids_of, load_case, load_family, logprobs_error, preloading, run, wait_until

pytestmark = pytest.mark.threads

GROUPED = load_case("qwen3-moe")
CASES = {
    "grouped": GROUPED,
    "latent": load_case("deepseek-v3"),
    "window": load_family("gpt-oss"),
    "sparse": load_family("deepseek-v3.2"),
    "recurrent": load_family("qwen3-next"),
}
# The first turn and its reply fill three pages.
FIRST_TURN, PAGES = 200, 3
KEPT = 64 * PAGES


@pytest.fixture
def start(start_daemon, without_ties, tmp_path):
    def start(*flags, model=None, **keywords):
        model = model or without_ties(GROUPED.model)
        sizes = ("--ctx", 256, "--cache-tokens", 512)
        return start_daemon(model, *ONE_CORE, *sizes, "--cache-dir", tmp_path / "cache", *flags, **keywords)

    return start


@pytest.fixture
def records(tmp_path):
    return lambda pattern="*.kv": sorted((tmp_path / "cache/kv").glob(pattern))


def text(seed, count):
    return np.random.default_rng(seed).integers(min(c.logits.shape[1] for c in CASES.values()), size=count).tolist()


def say(daemon, prompt, salt=b""):
    """It is greedy in effect. A request that is so by its settings would leave a record for its last page too."""
    fields = {"tokens": prompt, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
    fields["sampling"] = {"temperature": 1e-6}
    return daemon.client.collect_generated(daemon.client.send(generate=fields, cache_salt=salt))


def begin(daemon, seed=0, salt=b""):
    """Runs a conversation's first turn, and returns the prompt of its second."""
    prompt = text(seed, FIRST_TURN)
    return prompt + ids_of(say(daemon, prompt, salt)) + text(100 + seed, 20)


def go_on(daemon, prompt, salt=b""):
    """Checks the reply against the same tokens computed anew, and returns how many were cached."""
    reply = say(daemon, prompt, salt)
    assert logprobs_error(daemon.client, prompt, reply) < 0.01
    return reply.usage.cached_tokens


def leave(daemon, seed=0, salt=b""):
    prompt = begin(daemon, seed, salt)
    assert daemon.stop() == 0, daemon.log
    return prompt


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_stop_and_a_start_lose_no_conversation(start, without_ties, case):
    model = without_ties(case.model)
    first = start(model=model)
    prompts = [begin(first, seed) for seed in range(3)] + [leave(first, 3)]  # twice what the pool holds
    second = start(model=model)
    assert min(go_on(second, prompt) for prompt in prompts) >= KEPT
    folder = second.client.status().cache_folder
    assert folder.read_bytes > 0 and (folder.damaged_records, folder.failed_writes) == (0, 0)


@pytest.mark.parametrize("flags", [(), ("--cache-ram", 0)], ids=["with RAM", "without"])
def test_restored_pages_give_the_bits_of_kept_ones(start, flags):
    kept = start("--cache-disk", 0)
    expected = say(kept, begin(kept))
    prompt = leave(start(*flags))
    reply = say(start(*flags), prompt)
    assert reply.usage.cached_tokens == expected.usage.cached_tokens == KEPT
    assert reply.tokens == expected.tokens


@pytest.mark.parametrize("calls", ["io_uring_setup", "io_uring_enter", "O_DIRECT"])
def test_it_does_without(start, calls):
    prefix = [sys.executable, FORBID, calls]
    prompt = leave(start(prefix=prefix))
    assert go_on(start(prefix=prefix), prompt) == KEPT


def slow_disk(milliseconds):
    return {**preloading("slow_renames"), "RENAME_MILLISECONDS": str(milliseconds)}


def test_a_stop_waits_for_a_slow_disk(start):
    prompt = leave(start("--drain", 0, env=slow_disk(800)))
    assert go_on(start(), prompt) == KEPT


def test_a_second_signal_ends_that_wait(start, records):
    """The daemon then leaves from a signal handler, and joins no thread."""
    sanitizer = {"TSAN_OPTIONS": os.environ.get("TSAN_OPTIONS", "") + " report_thread_leaks=0"}
    daemon = start("--drain", 0, env=slow_disk(5000) | sanitizer)
    begin(daemon)
    daemon.process.terminate()
    wait_until(lambda: "stopping" in daemon.log)
    assert daemon.stop() == 0
    assert len(records()) < PAGES


def test_a_crash_during_a_write_leaves_nothing_behind(start, records):
    daemon = start(env=slow_disk(600_000))
    prompt = begin(daemon)
    wait_until(lambda: records("*.partial"))
    daemon.process.kill()
    daemon.wait()
    daemon = start()
    assert records("*.partial") == []
    assert go_on(daemon, prompt) == 0


def with_a_flipped_bit(data, _):
    return bytes([data[0] ^ 0x40]) + data[1:]


HARMS = {
    "damaged": with_a_flipped_bit,
    "torn": lambda data, _: data[: len(data) // 2],
    "foreign": lambda _, other: other,
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_a_bad_page_is_computed_again_and_replaced(start, records, tmp_path, harm):
    prompt = leave(start())
    shutil.copytree(tmp_path / "cache", tmp_path / "sound")
    paths, cached = records(), []
    assert len(paths) == PAGES
    for number, path in enumerate(paths):
        shutil.copytree(tmp_path / "sound", tmp_path / "cache", dirs_exist_ok=True)
        path.write_bytes(harm(path.read_bytes(), paths[number - 1].read_bytes()))
        daemon = start()
        cached.append(go_on(daemon, prompt))
        assert daemon.client.status().cache_folder.damaged_records == 1
        assert daemon.stop() == 0
        assert f"{path} is damaged" in daemon.log
    assert sorted(cached) == [0, 64, 128]
    assert go_on(start(), prompt) >= KEPT


@pytest.mark.parametrize(
    "flags", [("--cache-type", "q8_0"), ("--rope-scaling", "linear", "--rope-scale", 2)], ids=["type", "rope"]
)
def test_other_settings_use_other_records(start, flags):
    prompt = leave(start())
    other = start(*flags)
    assert say(other, prompt).usage.cached_tokens == 0
    assert other.stop() == 0
    assert go_on(start(), prompt) == KEPT


def test_other_kernels_use_the_same_pages_but_lay_states_out_otherwise(start, without_ties):
    for name, cached in ("grouped", KEPT), ("recurrent", 0):
        model = without_ties(CASES[name].model)
        prompt = leave(start(model=model))
        assert go_on(start("--isa", "scalar", model=model), prompt) == cached


def test_a_model_that_was_rewritten_in_place_uses_none_of_its_old_pages(start, without_ties, tmp_path):
    model = shutil.copytree(without_ties(GROUPED.model), tmp_path / "model")
    prompt = leave(start(model=model))
    (path,) = model.glob("*.safetensors")
    before, data = path.stat(), path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    weights = np.frombuffer(data, "<f4", offset=header).copy()
    weights[len(weights) // 2] += 1
    path.write_bytes(data[:header] + weights.tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert go_on(start(model=model), prompt) == 0


def test_salts_hold_across_a_restart(start, records):
    salt = b"a tenant's secret"
    prompt = leave(start(), salt=salt)
    assert not any(salt in path.read_bytes() for path in records())
    daemon = start()
    assert [say(daemon, prompt, each).usage.cached_tokens for each in (b"", salt + b"\0", salt)] == [0, 0, KEPT]


def test_the_limit_holds_and_the_oldest_conversation_loses_its_end_first(start, records):
    daemon = start()
    begin(daemon)
    wait_until(lambda: daemon.client.status().cache_folder.records == PAGES)
    old = leave(daemon)
    limit = (PAGES + 1) * records()[0].stat().st_size
    new = leave(start("--cache-disk", limit), 1)
    assert sum(path.stat().st_size for path in records()) == limit
    daemon = start()
    assert [go_on(daemon, new), go_on(daemon, old)] == [KEPT, 64]


@pytest.mark.parametrize("options", ["size=4k", "nr_inodes=1"], ids=["no blocks", "no inodes"])
def test_a_full_disk_costs_only_the_cache(start, tmp_path, options):
    (tmp_path / "cache").mkdir()
    script = f'mount -t tmpfs -o {options} full "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "cache"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("it needs to mount a tmpfs in a namespace of its own")
    daemon = start(prefix=prefix)
    prompts = [begin(daemon, seed) for seed in range(3)]
    for prompt in prompts:
        go_on(daemon, prompt)
    wait_until(lambda: daemon.client.status().cache_folder.failed_writes)
    assert "writes failed" in daemon.kmoe("cache").stdout
    assert daemon.stop() == 0
    assert daemon.log.count("cannot write") == 1 and "No space left on device" in daemon.log


def test_two_daemons_share_a_folder_and_only_the_same_model_shares_pages(start, without_ties):
    first, twin, stranger = start(), start(), start(model=without_ties(CASES["latent"].model))
    prompt = leave(first)
    for daemon in twin, stranger:
        wait_until(lambda daemon=daemon: daemon.client.status().cache_folder.records == PAGES)
    assert [go_on(twin, prompt), go_on(stranger, prompt)] == [KEPT, 0]


def test_the_command_shows_and_clears_it(start, records, tmp_path):
    folder = tmp_path / "cache"
    prompt = leave(start())
    assert f"{folder}: {PAGES} records" in run("kmoe", "cache", folder).stdout
    daemon = start("--cache-disk", "1G")
    assert f"{folder}: {PAGES} records" in daemon.kmoe("cache").stdout
    assert daemon.kmoe("cache").stdout.split("\n", 1)[1] in daemon.kmoe("status").stdout
    assert f"kmoe_cache_folder_max_bytes {1 << 30}\n" in daemon.kmoe("status", "--prometheus").stdout
    (folder / "kv/notes.kv").write_text("mine")
    assert f"removed {PAGES} records" in daemon.kmoe("cache", "--clear").stdout
    assert [path.name for path in records()] == ["notes.kv"]
    wait_until(lambda: daemon.client.status().cache_folder.bytes == 0)
    assert go_on(daemon, prompt) == 0


@pytest.mark.parametrize("named", [False, True], ids=["the daemon's", "named"])
def test_what_is_cleared_is_gone_from_memory_too_though_its_writes_were_due(start, records, tmp_path, named):
    daemon = start(env=slow_disk(20))
    prompts = [begin(daemon, seed) for seed in range(4)]
    assert "memory   cleared\n" in daemon.kmoe("cache", "--clear", *[tmp_path / "cache"] * named).stdout
    assert [say(daemon, prompt[:100]).usage.cached_tokens for prompt in prompts] == [0] * 4
    assert daemon.stop() == 0
    assert len(records()) == 4


def test_a_backup_leaves_the_records_out(start, tmp_path):
    leave(start())
    archive = subprocess.check_output(["tar", "--exclude-caches", "-cC", tmp_path, "cache"])
    assert b"cache/kv" in archive and b".kv\0" not in archive


def test_mistakes_name_their_cause(start, tmp_path):
    for done, words in [
        (run("kmoe", "cache", "--clear", tmp_path), "holds no KV cache"),
        (run("kmoe", "--connect", f"ipc://{tmp_path}/absent", "cache"), "kmoe cache DIR"),
    ]:
        assert done.returncode == 1 and words in done.stderr
    (tmp_path / "cache").touch()
    daemon = start(wait=False)
    assert daemon.wait() == 1
    assert f"cannot keep the KV cache in {tmp_path}/cache/kv: Not a directory" in daemon.log
