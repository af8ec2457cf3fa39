"""A dense model of small layers, whose vocabulary and context are as large as a test needs."""

import json

import numpy as np

HIDDEN = 32

ENDLESS_CONTEXT = 1 << 20  # so long that a reply would not end within any test


def write_noise_model(folder, vocabulary=64, context=1 << 20, nan_token=None, eos=None, layers=1):
    """The weights are seeded noise, and there is no tokenizer. `nan_token` gets an embedding of NaN.

    A prompt's tokens skip the last layer's attention, so it takes two layers to make a long one slow.
    """
    random = np.random.default_rng(0)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    tensors = {"model.norm.weight": np.ones(HIDDEN)}
    for layer in range(layers):
        for name in matrices:
            tensors[f"model.layers.{layer}.{name}.weight"] = random.normal(0, 0.2, (HIDDEN, HIDDEN))
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = np.ones(HIDDEN)
    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"{name}.weight"] = random.normal(0, 0.3, (vocabulary, HIDDEN))
    if nan_token is not None:
        tensors["model.embed_tokens.weight"][nan_token] = np.nan

    header, data = {}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += values.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": eos,
    }
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
