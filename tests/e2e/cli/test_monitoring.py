"""kmoe top, kmoe bench, Prometheus' text, and the journal's priorities."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from harness import BIN, ONE_CORE, load_case, wait_until

CASE = load_case("qwen3-moe")


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(CASE.model, *ONE_CORE, "--ctx", 128, "--cache-tokens", 1024, "--speculation", "off")


def test_top_maps_the_experts_that_were_chosen(daemon):
    daemon.client.logits([5])
    model = daemon.client.status().model

    def counted():
        counts = np.reshape(daemon.client.call(status={"expert_counts": True})[0].expert_counts, (model.layers, -1))
        return (counts.sum(1) == model.experts_per_token).all() and counts.tolist()

    counts, text = wait_until(counted), daemon.kmoe("top", check=True).stdout
    for words in "rates ", "queue ", "KV cache ", "drafts ", "on node 0":
        assert words in text
    assert [[int(cell != " ") for cell in line[8:]] for line in text.splitlines()[-model.layers :]] == counts
    assert "\033" not in text
    assert daemon.kmoe("top", "--interval", 0.05, "-n", 3).stdout.count("expert use") == 3


def test_bench_runs_each_length_with_each_number_of_clients(daemon):
    text = daemon.kmoe("bench", "--prompt", "4,70", "--clients", "1,3", "-n", 5, "--json", check=True).stdout
    rows = [json.loads(line) for line in text.splitlines()]
    assert [(row["prompt"], row["clients"]) for row in rows] == [(4, 1), (4, 3), (70, 1), (70, 3)]
    for row in rows:
        assert 0 < row["first_token_seconds"] <= row["slowest_first_token_seconds"]
        assert 0 < row["between_tokens_seconds"] <= row["between_tokens_p99_seconds"]
    rates = daemon.client.status().rates
    assert (rates.prefill_tokens, rates.decode_tokens) == (4 * 74, 8 * 4)
    assert len(daemon.kmoe("bench", "--prompt", 4, "-n", 2).stdout.splitlines()) == 2 + 2
    assert "512 is not from 1 to 64" in daemon.kmoe("bench").stderr


def test_bench_replays_agents_and_counts_what_the_daemon_computed(start_daemon):
    daemon = start_daemon(CASE.model, *ONE_CORE, "--ctx", 512, "--cache-tokens", 4096, "--speculation", "off")
    job = ("bench", "--agents", 3, "--turns", 4, "--system", 128, "--read", 70, "-n", 6)
    row = json.loads(daemon.kmoe(*job, "--json", check=True).stdout)
    prompts = [128 + 70 + 76 * turn for turn in range(4)]
    assert (row["context"], row["prompt_tokens"], row["generated_tokens"]) == (prompts[-1], 3 * sum(prompts), 3 * 4 * 6)
    assert row["computed_tokens"] == daemon.client.status().rates.prefill_tokens < 3 * (prompts[-1] + 3 * 64)
    assert 0 < row["first_token_seconds"] <= row["slowest_first_token_seconds"] < row["total_seconds"]
    assert 0 < row["longest_pause_seconds"] < row["total_seconds"]
    assert f"of {row['prompt_tokens']} prompt tokens" in daemon.kmoe(*job, check=True).stdout
    for wrong, words in [
        ((*job, "--turns", 6), "reach 584 tokens, and the context length is 512"),
        ((*job, "--clients", 2), "do not go with --agents"),
        (("bench", "--turns", 2), "give --agents"),
    ]:
        result = daemon.kmoe(*wrong)
        assert result.returncode == 2 and words in result.stderr


def test_benchs_agents_share_a_start_and_keep_their_history(scripted, tmp_path):
    text = "".join(map(chr, range(33, 127)))
    (tmp_path / "text").write_text(text)
    job = ("bench", "--agents", 2, "--turns", 2, "--system", 10, "--read", 5, "-n", 2, "--file", tmp_path / "text")
    scripted.kmoe(*job, check=True)
    firsts, seconds = ([prompt for prompt in scripted.prompts[-4:] if len(prompt) == n] for n in (15, 22))
    assert len(firsts) == 2 and firsts[0][:10] == firsts[1][:10] and firsts[0][:10] in 2 * text
    assert sorted(prompt[:17] for prompt in seconds) == sorted(prompt + "OK" for prompt in firsts)
    (tmp_path / "text").write_text("")
    assert "text is empty" in scripted.kmoe(*job).stderr


def test_prometheus_text_is_well_formed_and_counts(start_daemon, tmp_path):
    model = tmp_path / 'a "b"\\\nkmoe_ready 7'
    model.mkdir()
    for path in CASE.model.iterdir():
        (model / path.name).symlink_to(path)
    daemon = start_daemon(model, *ONE_CORE)
    daemon.client.generate_ids([1, 2, 3], 5)
    kinds, samples = {}, {}
    for line in daemon.kmoe("status", "--prometheus", check=True).stdout.splitlines():
        if match := re.fullmatch(r"# TYPE (\w+) (counter|gauge)", line):
            assert match[1] not in kinds
            kinds[match[1]] = match[2]
        elif not line.startswith("# HELP "):
            match = re.fullmatch(r'(\w+)(\{(\w+="([^"\\]|\\[\\"n])*",?)+\})? (\S+)', line)
            assert (kinds[match[1]] == "counter") == match[1].endswith("_total")
            samples[match[1]] = float(match[5])
    expected = {"ready": 1, "prefill_tokens_total": 3, "decode_tokens_total": 4, "requests_finished_total": 1}
    assert {name: samples[f"kmoe_{name}"] for name in expected} == expected
    assert samples["kmoe_resident_bytes"] > samples["kmoe_node_weight_bytes"] > 0


@pytest.mark.parametrize(("offset", "start"), [(0, "<3>"), (1, "kmoed: error")], ids=["journal", "inherited"])
def test_lines_for_the_journal_have_priorities(tmp_path, offset, start):
    with open(tmp_path / "log", "w") as log:
        stream = os.fstat(log.fileno())
        env = {**os.environ, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino + offset}"}
        subprocess.run([BIN / "kmoed", "--model", "/nonexistent"], stderr=log, env=env)
    assert (tmp_path / "log").read_text().splitlines()[-1].startswith(start)
