"""Where supervisors and keepers put their files, and how each knows that it is the only one."""

import errno
import os
import socket
import zlib
from pathlib import Path


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "vllm-ds4"


def replace_file(path: Path, text: str) -> None:
    """Readers see the old text or the new. Logs can hold prompts, so only the owner may read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)


def claim(name: str) -> socket.socket | None:
    """None if another process has it.

    An abstract socket has the scope of a port, across users and folders, and goes with its owner.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0vllm-ds4-{name[-60:]}-{zlib.crc32(name.encode()):08x}")
    except OSError as error:
        lock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return lock
