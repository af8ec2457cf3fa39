"""Writes and reads GGUF and safetensors files, with numpy alone."""

import functools
import json
import math
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# name: (GGUF id, values in a block, bytes in a block)
TYPES = {
    "F32": (0, 1, 4),
    "F16": (1, 1, 2),
    "BF16": (30, 1, 2),
    "Q4_0": (2, 32, 18),
    "Q5_0": (6, 32, 22),
    "Q8_0": (8, 32, 34),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "Q4_1": (3, 32, 20),
    "Q5_1": (7, 32, 24),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "IQ1_S": (19, 256, 50),
    "IQ1_M": (29, 256, 56),
    "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74),
    "IQ2_S": (22, 256, 82),
    "IQ3_XXS": (18, 256, 98),
    "IQ3_S": (21, 256, 110),
    "IQ4_NL": (20, 32, 18),
    "IQ4_XS": (23, 256, 136),
    "MXFP4": (39, 32, 17),
    "TQ1_0": (34, 256, 54),
    "TQ2_0": (35, 256, 66),
    "NVFP4": (40, 64, 36),
    "Q1_0": (41, 128, 18),
    "Q2_0": (42, 64, 18),
    "F8_E4M3": (43, 1, 1),
    "I32": (26, 1, 4),
    # For tests of refusals: a type of llama.cpp, one of ik_llama.cpp, and an id that nobody uses.
    "Q8_K": (15, 256, 292),
    "IQ4_KS": (144, 256, 136),
    "UNASSIGNED": (77, 1, 2),
    # Safetensors alone has these.
    "F8_E5M2": (None, 1, 1),
    "F8_E8M0": (None, 1, 1),
    "U8": (None, 1, 1),
    "BOOL": (None, 1, 1),
    "I8": (None, 1, 1),
    "I64": (27, 1, 8),
}
ALIGNMENT = 32
RANDOM_PERIOD = 200_003  # blocks; repeating them is quick, and with a prime no two rows are alike
# GGUF's ids for the types of values.
NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
STRING, ARRAY = 8, 9


@dataclass
class Tensor:
    """`shape` is outermost first. `data` is the file's bytes, a function that makes them, or None for a hole."""

    shape: tuple[int, ...]
    type: str
    data: bytes | Callable[[], bytes] | None = None

    @property
    def size(self):
        _, block_values, block_bytes = TYPES[self.type]
        return math.prod(self.shape) // block_values * block_bytes

    def contents(self):
        return self.data() if callable(self.data) else self.data

    def values(self):
        """The float32 values of a tensor of a float type."""
        if self.type == "BF16":
            return (np.frombuffer(self.contents(), "u2").astype("u4") << 16).view("f4").reshape(self.shape)
        return np.frombuffer(self.contents(), {"F32": "f4", "F16": "f2"}[self.type]).astype("f4").reshape(self.shape)


def encode(values, kind="F32"):
    """A tensor of F32, F16, BF16 or Q8_0."""
    values = np.ascontiguousarray(values, "f4")
    if kind == "BF16":
        bits = values.view("u4")
        data = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
    elif kind == "Q8_0":
        blocks = values.reshape(-1, 32)
        scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
        levels = np.rint(blocks / np.maximum(scales, 1e-30)).astype("i1")
        data = np.hstack([scales.astype("f2").view("i1"), levels])
    else:
        data = values.astype({"F32": "f4", "F16": "f2"}[kind])
    return Tensor(values.shape, kind, data.tobytes())


# type: (offset of a block's halves, their ratios for a mean near zero, spread of random levels under those)
RANDOM_SCALES = {
    "Q4_0": (0, [1], 4.6),
    "Q5_0": (0, [1], 9.2),
    "Q8_0": (0, [1], 74),
    "Q4_K": (0, [1, 7.5], 258),
    "Q5_K": (0, [1, 15.5], 527),
    "Q6_K": (208, [1], 1366),
}


@functools.cache
def recorded_blocks(kind):
    """Some blocks of a quantised type, each with its values, whose standard deviation is about 1/16."""
    tensors = read_gguf(Path(__file__).parents[2] / "fixtures/types/blocks.gguf")[1]
    blocks = np.frombuffer(tensors[kind].data, "u1").reshape(-1, TYPES[kind][2])
    return dict(zip(map(bytes, blocks), tensors[f"{kind}.values"].values(), strict=True))


def random_bytes(rng, shape, kind, spread):
    """The bytes of a tensor whose values have a mean near 0 and, for floats and RANDOM_SCALES, about that spread."""
    if TYPES[kind][1] > 1 and kind not in RANDOM_SCALES:
        blocks = list(recorded_blocks(kind))
        return b"".join(blocks[i] for i in rng.integers(len(blocks), size=math.prod(shape) // TYPES[kind][1]))
    if kind not in RANDOM_SCALES:
        return encode(rng.standard_normal(shape, "f4") * np.float32(spread), kind).data
    _, block_values, block_bytes = TYPES[kind]
    wanted = math.prod(shape) // block_values
    count = min(wanted, RANDOM_PERIOD)
    blocks = np.frombuffer(bytearray(rng.bytes(count * block_bytes)), "u1").reshape(count, block_bytes)
    at, ratios, natural = RANDOM_SCALES[kind]
    signs = rng.choice(np.array([-1, 1], "f4"), (count, 1))
    blocks[:, at : at + 2 * len(ratios)] = (signs * np.array(ratios, "f4") * (spread / natural)).astype("f2").view("u1")
    period = blocks.tobytes()
    return b"".join([period] * (wanted // count) + [period[: wanted % count * block_bytes]])


def lay_out(tensors, alignment):
    """Each tensor's offset within the data, and the end of the last."""
    offsets, end = [], 0
    for tensor in tensors.values():
        offsets.append(end + -end % alignment)
        end = offsets[-1] + tensor.size
    return offsets, end


def write_file(path, header, tensors, alignment):
    offsets, end = lay_out(tensors, alignment)
    with open(path, "wb") as file:
        file.write(header)
        for offset, tensor in zip(offsets, tensors.values(), strict=True):
            if tensor.data is not None:
                file.seek(len(header) + offset)
                assert file.write(tensor.contents()) == tensor.size
        file.truncate(len(header) + end)
    return Path(path)


def gguf_string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def gguf_value(value):
    """Its type's id and its bytes. An int is a U32 and a float an F32; numpy values keep their own types."""
    if isinstance(value, str | bytes):
        return STRING, gguf_string(value)
    if isinstance(value, list | np.ndarray):
        elements = [gguf_value(element) for element in value]
        kind = elements[0][0] if elements else STRING
        return ARRAY, struct.pack("<IQ", kind, len(elements)) + b"".join(data for _, data in elements)
    number = np.array(value, {int: "u4", float: "f4"}.get(type(value)))
    return next(kind for kind, code in NUMBERS.items() if number.dtype == code), number.tobytes()


def write_gguf(path, metadata, tensors):
    """`tensors` maps names to Tensors. Those without data take no room on the disk."""
    alignment = int(metadata.get("general.alignment", ALIGNMENT))
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, data = gguf_value(value)
        parts += [gguf_string(key), struct.pack("<I", kind), data]
    for offset, (name, tensor) in zip(lay_out(tensors, alignment)[0], tensors.items(), strict=True):
        count = len(tensor.shape)
        parts += [
            gguf_string(name),
            struct.pack(f"<I{count}QIQ", count, *tensor.shape[::-1], TYPES[tensor.type][0], offset),
        ]
    header = b"".join(parts)
    return write_file(path, header + bytes(-len(header) % alignment), tensors, alignment)


def divide(tensors, count):
    names = list(tensors)
    return [
        {name: tensors[name] for name in names[len(names) * i // count : len(names) * (i + 1) // count]}
        for i in range(count)
    ]


def write_split_gguf(folder, metadata, tensors, count):
    """Returns the paths of the parts."""
    paths = []
    for i, part in enumerate(divide(tensors, count)):
        keys = {
            "split.no": np.uint16(i),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        paths.append(
            write_gguf(Path(folder) / f"model-{i + 1:05}-of-{count:05}.gguf", keys if i else metadata | keys, part)
        )
    return paths


def read_gguf(path):
    """The metadata and the tensors of a small file."""
    data, at = Path(path).read_bytes(), 8

    def number(code):
        nonlocal at
        value = np.frombuffer(data, code, 1, at)[0]
        at += value.nbytes
        return value

    def value(kind):
        nonlocal at
        if kind == ARRAY:
            kind = number("u4")
            return [value(kind) for _ in range(number("u8"))]
        if kind != STRING:
            return number(NUMBERS[kind])
        length = int(number("u8"))
        at += length
        return data[at - length : at].decode()

    tensor_count, key_count = number("u8"), number("u8")
    metadata = {value(STRING): value(number("u4")) for _ in range(key_count)}
    names = {entry[0]: name for name, entry in TYPES.items()}
    tensors, offsets = {}, []
    for _ in range(tensor_count):
        name, shape = value(STRING), [int(number("u8")) for _ in range(number("u4"))]
        tensors[name] = Tensor(tuple(shape[::-1]), names[number("u4")])
        offsets.append(int(number("u8")))
    at += -at % int(metadata.get("general.alignment", ALIGNMENT))
    for offset, tensor in zip(offsets, tensors.values(), strict=True):
        tensor.data = data[at + offset : at + offset + tensor.size]
    return metadata, tensors


def write_safetensors(path, tensors):
    entries = {
        name: {"dtype": tensor.type, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.size]}
        for offset, (name, tensor) in zip(lay_out(tensors, 1)[0], tensors.items(), strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    return write_file(path, struct.pack("<Q", len(header)) + header, tensors, 1)


def write_folder(folder, config, tensors, shards=1):
    """A Hugging Face folder. It has a tokenizer only with Engram, whose hash needs the fixtures' own."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if config.get("text_config", config).get("engram_layer_ids"):
        shutil.copy(Path(__file__).parents[2] / "fixtures/models/llama/tokenizer.json", folder)
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    weight_map = {}
    for i, shard in enumerate(divide(tensors, shards)):
        path = write_safetensors(folder / f"model-{i + 1:05}-of-{shards:05}.safetensors", shard)
        weight_map |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def read_safetensors(path):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry["data_offsets"]
        tensors[name] = Tensor(tuple(entry["shape"]), entry["dtype"], data[start + begin : start + end])
    return tensors


def read_folder(folder):
    """The configuration and the tensors of a small folder with one weight file."""
    return json.loads((Path(folder) / "config.json").read_text()), read_safetensors(Path(folder) / "model.safetensors")
