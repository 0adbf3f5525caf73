"""Where config files live, and what they are called."""

import os
import re
from pathlib import Path

import platformdirs

from autotune.problem import Problem

KERNELS = "kernels"  # in a folder of configs: compiled ones, as Triton caches them


def shipped(name: str) -> Path:
    """A data folder of the project: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def home() -> Path:
    """The user's folder, where tuning writes by default."""
    return Path(os.path.expanduser(os.environ.get("AUTOTUNE_HOME") or platformdirs.user_data_dir("autotune")))


def search_path() -> list[Path]:
    """The folders that configs are served from, first to last."""
    named = [
        Path(os.path.expanduser(part)) for part in os.environ.get("AUTOTUNE_CONFIG_DIR", "").split(os.pathsep) if part
    ]
    ours = [] if os.environ.get("AUTOTUNE_SHIPPED") == "0" else [shipped("configs")]
    return list(dict.fromkeys(folder.absolute() for folder in (*named, home(), *ours)))


def variables_for(folder: Path) -> dict[str, str]:
    """Returns the variables with which a program is served from this folder too."""
    if folder in search_path():
        return {}
    if os.pathsep in str(folder):  # A list of folders would be split there.
        return {"AUTOTUNE_HOME": str(folder)}
    return {"AUTOTUNE_CONFIG_DIR": os.pathsep.join(filter(None, (str(folder), os.environ.get("AUTOTUNE_CONFIG_DIR"))))}


def device_slug(device_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]+", "_", device_name).strip("_")


def file_name(problem: Problem, device_name: str) -> str:
    parts = (f"{name}={text}" if text else name for name, text in problem.spelled().items())
    name = f"{problem.op},{','.join(parts)},device={device_slug(device_name)}.json"
    return name.replace("/", "%2F").replace("\0", "%00")  # a user's problem may hold any text
