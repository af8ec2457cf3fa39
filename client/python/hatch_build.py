"""The build's one step: compiles proto/kmoe.proto into a descriptor set, and into the type stubs of kmoe.protocol."""

import shutil
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        package = root / "kmoe"
        # An sdist has its own copies.
        if not (root / "PKG-INFO").exists():
            for name in ("proto/kmoe.proto", "LICENSE"):
                shutil.copyfile(root.parents[1] / name, package / Path(name).name)
        outputs = [f"--descriptor_set_out={package / 'kmoe.binpb'}", f"--pyi_out={package}"]
        if protoc.main(["protoc", f"-I{package}", *outputs, "kmoe.proto"]):
            raise RuntimeError(f"cannot compile {package / 'kmoe.proto'}; protoc has said why above")
        (package / "kmoe_pb2.pyi").replace(package / "protocol.pyi")
