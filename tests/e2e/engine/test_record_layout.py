"""KV pages and states outlive an upgrade, so their bytes may not change their meaning unnoticed.

Rounding differs between machines, so the test samples the high bytes of numbers, and allows a few to differ."""

import platform
import random

import pytest
from harness import ONE_CORE, ROOT, load_case, load_family

pytestmark = pytest.mark.plain_only

SCALAR = ("--isa", "scalar")
CASES = {name: (load_family(name).model, *SCALAR) for name in ("gpt-oss", "deepseek-v3.2", "deepseek-v4", "qwen3-next")}
CASES["q8_0"] = (load_case("qwen3-moe").model, *SCALAR, "--cache-type", "q8_0")
if platform.machine() == "x86_64":  # vector kernels have their own layout of this state
    CASES["qwen3-next, avx2"] = (load_family("qwen3-next").model, "--isa", "avx2")
LAYOUT = '"kmoe KV records 1"'
# One for each record, as "pytest -s" prints them.
SAMPLES = {
    "gpt-oss": [
        "b1ba423c0034ae2cbb3d00b900b038bb3a00b8000000b0acae00bf00403e00343a39ad0000b900b83b0038be0031340039000000",
        "bd20b1be003d363dc0bc00bb00c042babb003e00000036b6390041003bb2003dbdb43700003e00bbbe00423900bf3d00be000000",
    ],
    "deepseek-v3.2": [
        "b53f38b73d313d2d3a3936383e393638b43bbf3700b9b940b60039002c3a3bbc3b2d343b004137beb03e3ec036c0bc00aa000000"
    ],
    "deepseek-v4": [
        "00003f3f0000ff0000ffff00003f4041003f00be003fff0000ff00003fff3e00003f00be3fff000000bf40000000000040000000",
        "0000bb3900003d00aeb6bc35353835373fbfbdb40040ae003cb6000040bc402100b000bd3f32b5003742b4003a36b400b8b62fb8",
        "bf3d2d2f00b73eb8c436b900bdbcbf3db500b334b4b8b8bc00343f3cc1b400b9b200be3400333cbd3db9b83cbec0bcbd3cb9003a",
    ],
    "qwen3-next": [
        "0000000000bc3e0000000000000000003f003c00000000000000bf000000000000000000000000000000003f400000003e00bf3d",
        "a9bbbcb200bec14039bb003700373db93700bc0000003f1a3c00b20025ba003d383a3800003600b33600b6ba00b1b400bb000000",
    ],
    "q8_0": [
        "1e03b2cf00850000b00020f20020ece4c700000000005edcdf250038df0af500c9000000f500f409fe00e600c5000f00b00000bc"
    ],
    "qwen3-next, avx2": [
        "a9bbbcb200bec14039bb003700373db93700bc0000003f1a3c00b20025ba003d383a3800003600b33600b6ba00b1b400bb000000",
        "bf000000000000bf3d00000000000000be00000000bf00000000bb00000000000000000000bf00000000003e00bf00bfbe003c3d",
    ],
}
ADVICE = "raise RECORD_LAYOUT in kv_tiers.c, unless a fixture changed; then record the samples"


def sample(record):
    words = int.from_bytes(record[-32:-24], "little") // 4
    return bytes(record[4 * word + 3] for word in random.Random(0).sample(range(words), 52))


def agreement(found, recorded):
    pairs = [pair for pair in zip(found, recorded, strict=True) if any(pair)]
    return sum(a == b for a, b in pairs) / len(pairs)


@pytest.mark.parametrize("name", CASES)
def test_the_records_bytes_are_those_of_this_layouts_number(start_daemon, tmp_path, name):
    daemon = start_daemon(*CASES[name], *ONE_CORE, "--ctx", 128, "--speculation", "off", "--cache-dir", tmp_path)
    daemon.client.generate(random.Random(0).choices(range(60), k=66), max_tokens=1, sampling={"temperature": 1})
    assert daemon.stop() == 0
    found = sorted(sample(path.read_bytes()) for path in tmp_path.glob("kv/*.kv"))
    print(f'\n    "{name}": {[each.hex() for each in found]},')
    assert f"#define RECORD_LAYOUT {LAYOUT}" in (ROOT / "daemon/kv_tiers.c").read_text()
    assert len(found) == len(SAMPLES[name]), ADVICE
    for recorded in map(bytes.fromhex, SAMPLES[name]):
        assert max(agreement(each, recorded) for each in found) >= 0.9, ADVICE
