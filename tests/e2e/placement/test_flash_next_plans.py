"""Plans for the published forms of Qwen3.8-Flash-Next, from their full-size headers."""

import bisect

import pytest
from flash_next import write_iq3_xxs, write_merged_q8_0, write_mtp, write_published_folder
from plans import make_plan, run_plan, weights_held

pytestmark = pytest.mark.sanitizer_every(2)

GIB = 1 << 30
# What is free on a desktop with 64 GB of RAM and a 12 GB GPU.
RAM, VRAM = "52G", "11G"


@pytest.fixture(scope="module")
def iq3_xxs(tmp_path_factory):
    return write_iq3_xxs(tmp_path_factory.mktemp("IQ3_XXS"))


def test_the_header_has_the_published_sizes(iq3_xxs):
    """The published first part also has a vocabulary, of 11 MB."""
    first, second = (path.stat().st_size for path in sorted(iq3_xxs.parent.iterdir()))
    assert first == pytest.approx(47_039_860_096, abs=12e6)
    assert second == 28_800_138_432


@pytest.mark.parametrize(("vram", "with_mtp"), [(VRAM, False), (VRAM, True), ("12G", False)])
def test_iq3_xxs_fits_a_desktop_at_131072_tokens_with_no_flag(iq3_xxs, tmp_path, vram, with_mtp):
    mtp = ("--draft-model", write_mtp(tmp_path / "mtp.gguf")) if with_mtp else ()
    plan = make_plan(iq3_xxs, "--ram", RAM, "--vram", vram, *mtp)
    host, gpu = plan["devices"]
    assert (plan["cache_type"], plan["settings"]["mtp_layers"]) == ("f16", with_mtp)
    assert gpu["pool"]["kv_tokens"] >= plan["context"] >= 131072
    assert {layer[part] for layer in plan["layers"] for part in ("attention", "feed_forward", "streamed_to")} == {
        "gpu0"
    }
    assert plan["head"] == "gpu0" and gpu["experts"] and not plan["elsewhere"]
    assert host["weights"] + host["cache"] < 47 * GIB
    assert "warning" not in plan["log"]
    if not with_mtp:  # each weight is held once, and the table not at all
        assert weights_held(plan) == pytest.approx(iq3_xxs.stat().st_size, rel=0.005)


def test_a_smaller_gpu_keeps_its_layers_and_streaming_at_131072_tokens(iq3_xxs):
    plan = make_plan(iq3_xxs, "--ram", RAM, "--vram", "8G")
    assert plan["context"] == 131072
    assert {layer[part] for layer in plan["layers"] for part in ("attention", "streamed_to")} == {"gpu0"}


def test_an_mtp_file_beside_the_model_gives_way_before_the_context_does(tmp_path):
    """The GPU is the smallest with which the model and its MTP layer fit at all."""
    (snapshot := tmp_path / "models--org--m/snapshots/a").mkdir(parents=True)
    model, _ = write_iq3_xxs(snapshot), write_mtp(snapshot / "mtp-m.gguf")
    flags, forced, sizes = ("--ram", "40G", "--vram"), ("--speculation", "mtp"), range(6 * GIB, 10 * GIB, GIB // 16)
    vram = sizes[bisect.bisect(sizes, False, key=lambda size: not run_plan(model, *forced, *flags, size).returncode)]
    kept, plan = make_plan(model, *forced, *flags, vram), make_plan(model, *flags, vram)
    assert kept["settings"]["mtp_layers"] == 1 and kept["context"] < 8192
    assert plan["settings"]["mtp_layers"] == 0 and plan["context"] >= 8192 and "MTP layer is left out" in plan["log"]


def test_too_little_ram_is_refused_without_counting_the_table(iq3_xxs):
    result = run_plan(iq3_xxs, "--ram", "28G", "--gpus", 0)
    assert result.returncode == 1 and "--ram 44G" in result.stderr and "--offload-disk" in result.stderr


def test_merged_matrices_after_a_part_without_tensors(tmp_path):
    plan = make_plan(write_merged_q8_0(tmp_path), "--ram", "140G", "--gpus", 0)
    assert plan["log"] == ""
    assert weights_held(plan) == pytest.approx(125.7e9 * 34 / 32, rel=0.005)


@pytest.mark.parametrize(("fp8", "ram", "size"), [(False, "260G", 2 * 128.3e9), (True, "140G", 134.3e9)])
def test_the_publishers_folders(tmp_path, fp8, ram, size):
    """With the MTP layer, and without the table, which stays in its 128 tensors on disk."""
    plan = make_plan(write_published_folder(tmp_path, fp8), "--ram", ram, "--gpus", 0)
    assert "warning" not in plan["log"]
    assert (plan["settings"]["mtp_layers"], plan["settings"]["indexer_layers"]) == (1, 12)
    assert weights_held(plan) == pytest.approx(size, rel=0.005)
