"""Writes accrual/_proto: the descriptors of the proto files, and their types.

Descriptors, unlike generated code, suit every release of the Protobuf runtime.
"""

import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parent / "proto"
PACKAGE = "accrual/_proto"


def copy_with_imports(name: str, folder: Path) -> None:
    """The types import each other by the paths of the files, so those must be the package's."""
    text = (SOURCES / name).read_text()
    (folder / name).write_text(text.replace('import "proto/', f'import "{PACKAGE}/'))
    for imported in re.findall(r'import "proto/(.*)";', text):
        copy_with_imports(imported, folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, PACKAGE)
        folder.mkdir(parents=True)
        copy_with_imports("agent.proto", folder)
        (HERE / PACKAGE).mkdir(exist_ok=True)
        (HERE / PACKAGE / "__init__.pyi").touch()
        arguments = [f"-I{root}", f"-I{files('grpc_tools') / '_proto'}", f"--pyi_out={HERE}"]
        fresh, installed = Path(root, "agent.binpb"), HERE / PACKAGE / "agent.binpb"
        arguments += ["--include_imports", f"--descriptor_set_out={fresh}"]
        if protoc.main(["protoc", *arguments, *map(str, sorted(folder.iterdir()))]) != 0:
            sys.exit("protoc failed")
        # Another process may be importing the package.
        if not installed.exists() or installed.read_bytes() != fresh.read_bytes():
            installed.write_bytes(fresh.read_bytes())


if __name__ == "__main__":
    main()
