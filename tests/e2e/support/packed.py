"""Weights as safetensors holds them with their scales apart. Each function gives the tensors, and their values."""

import numpy as np
from model_files import Tensor, encode

CODES = np.arange(127)
E4M3 = np.where(CODES < 8, CODES / 512, (1 + CODES % 8 / 8) * 2.0 ** (CODES // 8 - 7))


def spread_over(scales, block, shape):
    return scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def as_fp8(name, values, block=(128, 128), kind="F32", ending="_scale_inv"):
    """Neighbouring scales differ widely, so that a wrong one shows."""
    grid = (*values.shape[:-2], -(-values.shape[-2] // block[0]), -(-values.shape[-1] // block[1]))
    powers = np.random.default_rng(0).integers(0, 9, grid) + np.ceil(np.log2(abs(values).max() / 448))
    if kind == "F8_E8M0":
        scales, stored = 2**powers, Tensor(grid, kind, (powers + 127).astype("u1").tobytes())
    else:
        stored = encode(2**powers * 1.3, kind)
        scales = stored.values()
    scales = spread_over(scales, block, values.shape)
    codes = np.searchsorted(E4M3, abs(values) / scales).clip(max=126)
    levels = Tensor(values.shape, "F8_E4M3", (codes | (values < 0) << 7).astype("u1").tobytes())
    return {name: levels, name + ending: stored}, np.copysign(E4M3[codes], values) * scales


def as_int4(name, values, group=32, kind="BF16"):
    stored = encode(abs(values).reshape(len(values), -1, group).max(2) / 7, kind)
    scales = spread_over(stored.values(), (1, group), values.shape)
    levels = np.rint(values / scales).clip(-8, 7)
    nibbles = (levels + 8).astype("u1")
    packed = Tensor((len(values), values.shape[1] // 8), "I32", (nibbles[:, ::2] | nibbles[:, 1::2] << 4).tobytes())
    return {f"{name}_packed": packed, f"{name}_scale": stored}, levels * scales


def pack_all(tensors, pack, chosen=lambda name: "_proj" in name, **keywords):
    """A folder's tensors with the chosen ones packed, and the same values in F32."""
    packed, plain = {}, {}
    for name, tensor in tensors.items():
        parts, values = pack(name, tensor.values(), **keywords) if chosen(name) else ({name: tensor}, tensor.values())
        packed |= parts
        plain[name] = encode(values)
    return packed, plain


def fp8_config(block):
    return {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}}


def compressed_config(form, **weights):
    groups = {"group_0": {"weights": {"num_bits": 4 if "pack" in form else 8, "symmetric": True, **weights}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}}
