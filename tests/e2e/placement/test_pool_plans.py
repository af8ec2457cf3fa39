"""Plans in which KV pages, staging and cached experts share a GPU's memory, from full-size headers."""

import pytest
from model_shapes import write_from_header
from plans import make_plan, run_plan
from published_headers import SIGMOID, Header, ends, experts, gqa, heads_of, mlp, moe, norms, sizes

GIB = 1 << 30
# Each header, the bytes of a token's KV cache, and its layers with experts.
MODELS = {
    "Qwen3-235B": (
        Header(
            "qwen3moe", "qwen2",
            sizes(94, 262144, 4096, 12288, 64, 4, 5e6, 1e-6) + experts(128, 8, 1536) + heads_of(128),
            ends(151936, 4096), [(range(94), norms(4096) | gqa(4096, 8192, 512, norm=128) | moe(4096, 128, 1536))]),
        94 * 2048, 94),
    "GLM-4.7": (
        Header(
            "glm4moe", "glm4",
            sizes(92, 202752, 5120, 12288, 96, 8, 1e6, 1e-5) + experts(160, 8, 1536) + heads_of(128) + SIGMOID
            + " rope.dimension_count=64 expert_shared_count=1 leading_dense_block_count=3 expert_weights_scale=2.5",
            ends(151552, 5120),
            [(range(92), norms(5120, "post_attention_norm") | gqa(5120, 12288, 1024, norm=128, biases=True)),
             (range(3), mlp(5120, 12288)), (range(3, 92), moe(5120, 160, 1536, 1536, bias=True))]),
        92 * 4096, 89),
}  # fmt: skip
GPU = ("--gpus", 1, "--vram", "24G")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return {name: write_from_header(folder / f"{name}.gguf", spec[0], "Q4_K_M", None) for name, spec in MODELS.items()}
