"""Drafters of the published proportions that are never right in the clock's dry runs, where every reply is token 0."""

import numpy as np
from block_drafters import GROUPED_NAMES, LAYERS, grouped_shapes, renamed
from clocked import dry_run
from model_files import Tensor, write_folder
from plans import make_plan

KINDS = ["eagle3", "dspark"]
HEAD_ROWS = 32000
VOCABULARIES = {"gpt-oss-120b": 201088, "qwen3-235b": 151936, "deepseek-v3": 129280, "flash-next": 248320}


def write_useless_drafter(folder, model, kind):
    """Its head lacks token 0."""
    plan = make_plan(model, "--gpus", 0, "--ram", "2T")
    hidden, layers = plan["settings"]["hidden"], plan["settings"]["layers"]
    config = LAYERS | {
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "vocab_size": VOCABULARIES[model.name.rsplit("-", 1)[0]],
    }
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "layer_types": None}
    config |= {"num_hidden_layers": 1 if kind == "eagle3" else 5}
    if kind == "eagle3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"]}
        shapes = {name: shape for name, shape in grouped_shapes(config, 3).items() if name != "enc.output_norm"}
        shapes |= {f"blk.0.attn_{m}": (shapes[f"blk.0.attn_{m}"][0], 2 * hidden) for m in "qkv"}
    else:
        config |= {"architectures": ["DSparkDraftModel"], "block_size": 7, "mask_token_id": 1}
        config |= {"target_layer_ids": np.linspace(0, layers - 2, 5).astype(int).tolist()}
        shapes = grouped_shapes(config, 5, 256) | {"markov_w2": (HEAD_ROWS, 256)}
    shapes["output"] = HEAD_ROWS, hidden
    tensors = {renamed(name, GROUPED_NAMES): Tensor(shape, "BF16") for name, shape in shapes.items()}
    tensors |= {"layers.0.hidden_norm.weight": Tensor((hidden,), "BF16")} if kind == "eagle3" else {}
    return write_folder(
        folder, config, tensors | {"d2t": Tensor((HEAD_ROWS,), "I64", np.ones(HEAD_ROWS, "i8").tobytes())}
    )


def turn_seconds(model, turns, drafter=None, **settings):
    model.with_suffix(".counts").unlink(missing_ok=True)
    flags = ("--speculation", "mtp", "--draft-model", drafter) if drafter else ()
    return [
        span["seconds"]
        for span in dry_run(model, turns, *flags, hot_experts="learn", locality=0.67, **settings)["spans"]
    ]
