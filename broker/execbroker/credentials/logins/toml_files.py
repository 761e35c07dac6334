"""Reading a settings file in TOML whose values may have any type. No I/O."""

from __future__ import annotations

from typing import Any


def toml_document(text: str) -> dict[str, Any]:
    """It is empty if the text does not parse."""
    if not text:
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def table(document: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := document.get(key), dict) else {}


def tables(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
