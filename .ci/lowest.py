"""Prints the project's requirements, each pinned to its lower bound. torch 2.10 has no small build, and is left out."""

from pathlib import Path

import tomllib

for requirement in tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]:
    if not requirement.startswith("torch"):
        print(requirement.replace(">=", "==", 1))
