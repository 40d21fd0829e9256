"""The TOML file that ATTN_DISPATCH_CONFIG names. Its format is described in docs/overrides.md."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from attn_dispatch.selection.conditions import Record
from attn_dispatch.selection.routing import Backends, Route


class UserConfig(Record):
    format_version: Literal[1] = 1
    disable: Backends = ()
    routes: tuple[Route, ...] = ()


def load_config(path: str) -> UserConfig:
    try:
        data = Path(path).expanduser().read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return UserConfig.model_validate(_lower(tomllib.loads(data.decode(encoding))))
    except ValidationError as error:
        problem = "; ".join(map(_describe, error.errors()))
    except (OSError, ValueError) as error:
        problem = str(error)
    raise ValueError(f"ATTN_DISPATCH_CONFIG={path}: {problem}")


def _lower(value: Any) -> Any:
    """Letter case matters nowhere but in a reason, which is shown as written."""
    if isinstance(value, dict):
        lowered = {key.lower(): item for key, item in value.items()}
        if len(lowered) < len(value):
            raise ValueError(f"the keys {', '.join(value)} hold one twice, in another letter case")
        return {key: item if key == "reason" else _lower(item) for key, item in lowered.items()}
    if isinstance(value, list):
        return [_lower(item) for item in value]
    return value.strip().lower() if isinstance(value, str) else value


def _describe(error: Any) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"unknown key {where}"
    return f"{where}: {error['msg'].removeprefix('Value error, ')}"
