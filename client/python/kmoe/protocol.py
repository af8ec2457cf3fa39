"""The messages and enums of kmoe.proto, under the names that protoc gives them.

They are built here from a descriptor set, which every protobuf runtime reads. protoc's Python code would refuse a
runtime older than the protoc that wrote it.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


def _load() -> dict[str, Any]:
    path = Path(__file__).with_name("kmoe.binpb")
    if not path.exists():
        raise ImportError(f'{path.parent} is not built; install it with "pip install {path.parents[1]}"')
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
    names = {name.removeprefix("kmoe."): kind for name, kind in message_factory.GetMessages([file]).items()}
    for name, kind in names.items():
        kind.__module__ = __name__  # for pickle
        kind.__qualname__ = name
    descriptor = names["Request"].DESCRIPTOR.file
    for name, enum in descriptor.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update(names[name].items())
    return {**names, "DESCRIPTOR": descriptor}


globals().update(_load())


# In a checkout, which has no stubs, this also tells a type checker that the names above exist.
def __getattr__(name: str) -> Any:  # noqa: ANN401
    raise AttributeError(f"kmoe.proto has no {name}")
