"""Finds the family that a config.json asks for."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import msgspec

from colibrid.errors import FormatError, StorageError, UnsupportedError
from colibrid.families.blueprint import Blueprint
from colibrid.families.family import Family

GROUP = "colibrid.families"


class _Header(msgspec.Struct):
    model_type: str


def find_family(model_type: str) -> Family[Any]:
    installed = entry_points(group=GROUP)
    if model_type not in installed.names:
        raise UnsupportedError(f"unknown family {model_type!r}; installed: {', '.join(sorted(installed.names))}")
    try:
        family: Family[Any] = installed[model_type].load()
    except Exception as error:
        raise UnsupportedError(f"the plugin for {model_type!r} failed to load: {error!r}") from error
    return family


def describe(config_path: Path) -> Blueprint:
    try:
        text = config_path.read_text(encoding="utf-8-sig")
        family = find_family(msgspec.json.decode(text, type=_Header).model_type)
        return Blueprint(family, msgspec.json.decode(text, type=family.config))
    except OSError as error:
        raise StorageError(f"{config_path}: {error.strerror}") from error
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"{config_path}: {error}") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"{config_path}: {error}") from error
