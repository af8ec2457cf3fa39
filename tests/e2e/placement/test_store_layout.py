"""Weights that systemd kept outlive an upgrade, so the loader may not change their bytes unnoticed."""

import contextlib
import hashlib
import os

import pytest
from fd_store import FdStore
from harness import ONE_CORE, load_case, load_family

# Between them: transposed, fused, derived and widened matrices, and each kind of scale.
MODELS = {name: load_family(name).model for name in ("deepseek-v3-fp8", "deepseek-v4", "gpt-oss-mxfp4", "kimi-k2-int4")}
MODELS |= {"qwen3.5-moe": load_family("qwen3.5-moe").model, "q4_k_m": load_case("deepseek-v3-q4_k_m").model}
DIGESTS = {
    "deepseek-v3-fp8": "4b66f4a1fff1fc2b",
    "deepseek-v4": "c8e2ddfe1366ff9d",
    "gpt-oss-mxfp4": "5c0586c6ba762a39",
    "kimi-k2-int4": "3af7a8f487075dd4",
    "qwen3.5-moe": "b3c59505d69a3db2",
    "q4_k_m": "c8a37d776783b4f6",
}
ADVICE = "raise MAGIC in fd_store.c, unless a fixture, the plan or a type's panels changed; then record the digest"


@pytest.mark.parametrize("name", MODELS)
def test_the_kept_bytes_are_those_of_this_layouts_number(start_daemon, private_home, name):
    with contextlib.closing(FdStore(private_home / "notices", start_daemon)) as fd_store:
        assert fd_store.start(MODELS[name], *ONE_CORE, "--shards", 2).stop() == 0
        kept = os.pread(fd_store.kept, os.fstat(fd_store.kept).st_size, 0)
    weights = kept[: len(kept) >> 21 << 21]  # whole huge pages, before the record
    assert b"kmoe store 1\0" in kept[len(weights) :]
    assert hashlib.sha256(weights).hexdigest()[:16] == DIGESTS[name], ADVICE
