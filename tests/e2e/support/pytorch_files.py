"""Writes pytorch_model.bin as torch.save does, without torch."""

import collections
import io
import math
import pickle
import sys
import types
import zipfile
from unittest import mock

STORAGES = {
    "F32": "FloatStorage",
    "F16": "HalfStorage",
    "BF16": "BFloat16Storage",
    "I64": "LongStorage",
    "BOOL": "BoolStorage",
}
Storage = collections.namedtuple("Storage", "key tensor")


def module_with(name, members):
    """pickle names only what it can import."""
    module = types.ModuleType(name)
    vars(module).update({member: type(member, (), {"__module__": name}) for member in members})
    return module


TORCH, UTILS = module_with("torch", STORAGES.values()), module_with("torch._utils", ["_rebuild_tensor_v2"])


class View:
    def __init__(self, storage, changes):
        shape = storage.tensor.shape
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        self.arguments = {"storage": storage, "offset": 0, "shape": shape, "strides": strides} | changes

    def __reduce__(self):
        return UTILS._rebuild_tensor_v2, (*self.arguments.values(), False, collections.OrderedDict())


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        return "storage", getattr(TORCH, STORAGES[value.tensor.type]), value.key, "cpu", math.prod(value.tensor.shape)


def write_pytorch(path, tensors, protocol=2, compression=zipfile.ZIP_STORED, more=(), **changes):
    """`more` are further members of the state dict. `changes` replace each tensor's offset, shape or strides."""
    storages = {name: Storage(str(key), tensor) for key, (name, tensor) in enumerate(tensors.items())}
    state = collections.OrderedDict({name: View(storage, changes) for name, storage in storages.items()} | dict(more))
    state._metadata = collections.OrderedDict({"": {"version": 1}})
    with mock.patch.dict(sys.modules, {"torch": TORCH, "torch._utils": UTILS}):
        Pickler(pickled := io.BytesIO(), protocol).dump(state)
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(zipfile.ZipInfo("pytorch_model/data.pkl"), pickled.getvalue(), compression)
        for key, tensor in storages.values():
            archive.writestr(zipfile.ZipInfo(f"pytorch_model/data/{key}"), tensor.contents(), compression)
    return path
