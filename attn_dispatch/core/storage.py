"""Where files that outlive a process go."""

import os
from pathlib import Path


def cache_directory() -> Path:
    """It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn_dispatch")
