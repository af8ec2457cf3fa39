"""Each tiny model's logits against those of transformers, however the work is divided."""

import numpy as np
import pytest
from harness import CASES, CHUNK, FAMILIES, ONE_CORE, load_case, logits_error
from isas import runnable

pytestmark = [pytest.mark.slow, pytest.mark.sanitizer_every(6)]


def logits_with(start_daemon, case, *flags):
    daemon = start_daemon(case.model, *ONE_CORE, "--ctx", 192, *flags)
    logits = daemon.client.logits(case.tokens)
    assert daemon.stop() == 0, daemon.log
    return logits


@pytest.mark.parametrize(("chunk", "shards"), [(192, 1), (5, 3), (1, 2), (64, 8)])
@pytest.mark.parametrize("name", CASES)
def test_chunks_and_shards(start_daemon, name, chunk, shards):
    case = load_case(name)
    got = logits_with(start_daemon, case, "--chunk", chunk, "--shards", shards)
    assert logits_error(got, case.logits) <= (case.decode_tolerance if chunk < 8 else case.tolerance)


@pytest.mark.parametrize("name", [*CASES, *(f"../families/{name}" for name in FAMILIES)])
def test_no_row_of_a_fixture_is_excused(name):
    case = load_case(name)
    assert len(case.logits) > 128 and len(case.logits) % CHUNK == 2
    for row in range(len(case.logits)):
        spoilt = case.logits.copy()
        spoilt[row] *= 1.1
        assert logits_error(spoilt, case.logits) > case.tolerance


@pytest.mark.parametrize("isa", ["scalar", "avx2", "avx512", "amx"])
@pytest.mark.parametrize("name", CASES)
def test_instruction_sets(start_daemon, name, isa):
    if not runnable(isa):
        pytest.skip(f"this CPU lacks {isa}")
    case = load_case(name)
    daemon = start_daemon(case.model, *ONE_CORE, "--ctx", 192, "--chunk", CHUNK, "--isa", isa)
    assert daemon.client.status().kernels.cpu.startswith(isa)
    assert logits_error(daemon.client.logits(case.tokens), case.logits) <= case.tolerance
    decoded = logits_with(start_daemon, case, "--chunk", 2, "--isa", isa)
    assert logits_error(decoded, case.logits) <= case.decode_tolerance


@pytest.mark.parametrize("name", CASES)
def test_the_thread_count_changes_no_bit(start_daemon, name):
    case = load_case(name)
    one, two, five = (
        logits_with(start_daemon, case, "--chunk", CHUNK, "--shards", 2, "--threads", n) for n in (1, 2, 5)
    )
    assert np.array_equal(one, two)
    assert np.array_equal(one, five)


@pytest.mark.parametrize("name", ["deepseek-v3-q4_k_m", "qwen3-moe"])
def test_the_thread_count_changes_no_bit_of_a_reply_to_a_long_prompt(start_daemon, name):
    case = load_case(name)

    def reply(threads):
        client = start_daemon(case.model, "--gpus", 0, "--ctx", 1100, "--threads", threads).client
        sampling = {"temperature": 1, "seed": 1}
        return client.generate(
            case.tokens * 7, max_tokens=40, ignore_eos=True, top_logprobs=3, sampling=sampling
        ).tokens

    assert reply(1) == reply(2) == reply(5)


@pytest.mark.parametrize("name", CASES)
def test_sequences_that_share_passes_do_not_mix(start_daemon, name):
    case = load_case(name)
    client = start_daemon(case.model, *ONE_CORE, "--ctx", 192, "--cache-tokens", 2048, "--chunk", 40).client
    lengths = [134, 63, 64, 65, 33, 129]
    requests = []
    for length in lengths:
        client.send(generate={"tokens": case.tokens[::-1][:length], "max_tokens": 20, "ignore_eos": True})
        requests.append(client.send(logits={"tokens": case.tokens[:length]}))
    for length, request in zip(lengths, requests, strict=True):
        assert logits_error(client.collect_logits(request), case.logits[:length]) <= case.tolerance
