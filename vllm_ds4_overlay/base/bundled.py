"""Where `csrc/`, `profiles/` and `patches/` are: in the package, or beside it in a checkout."""

from pathlib import Path
from typing import Literal


def bundled(folder: Literal["csrc", "profiles", "patches"]) -> Path:
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder
