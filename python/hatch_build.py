"""Builds the program and compiles the messages when a wheel is built."""

import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildProgram(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = Path(self.root).parent / "scripts/stage-wheel.sh"
        if not script.exists():
            raise RuntimeError("the package is built from a whole checkout; use its git URL")
        runpy.run_path(str(Path(self.root, "compile_protocol.py")), run_name="__main__")
        self._staged = tempfile.TemporaryDirectory()
        subprocess.run([script, self._staged.name], check=True)
        for folder in "bin", "lib":
            build_data["force_include"][f"{self._staged.name}/{folder}"] = f"accrual/{folder}"
        # It holds a program, and no extension module.
        build_data["tag"] = "py3-none-manylinux_2_28_x86_64"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staged.cleanup()
