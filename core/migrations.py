"""Every stored format's version, and the steps from each older one. No other code knows of older formats.

A reader passes the parsed file to `migrated`. Files are never rewritten, since checksums identify them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from eventcap.core.errors import EventcapError

Format = Literal["shards", "shard record", "model"]
Content = dict[str, Any]


def current_version(kind: Format) -> int:
    return len(_STEPS[kind]) + 1


def migrated(kind: Format, content: object, source: str | Path) -> Content:
    """Bring a stored file's content to the current version. A later release's file is refused."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not (isinstance(content, dict) and isinstance(version, int) and version >= 1):
        raise EventcapError(f"{source} has no valid format_version: it is damaged, or not eventcap's.")
    if version > current_version(kind):
        raise EventcapError(
            f"{source} has format version {version}, and this release reads up to {current_version(kind)}. "
            "Upgrade to a newer eventcap."
        )
    for step in _STEPS[kind][version - 1 :]:
        content = step(content)
    return content | {"format_version": current_version(kind)}


def _unchanged(content: Content) -> Content:
    """The next version only added optional fields."""
    return content


def _list_the_index(manifest: Content) -> Content:
    """Version 1 of the shards has a single index."""
    return {name: value for name, value in manifest.items() if name != "index"} | {
        "indexes": [manifest.get("index")]
    }


def _rename_hears(content: Any) -> Any:
    """`hears` became `uses_speech`, in feature spaces and language models at any depth."""
    if isinstance(content, list):
        return [_rename_hears(item) for item in content]
    if not isinstance(content, dict):
        return content
    return {"uses_speech" if key == "hears" else key: _rename_hears(value) for key, value in content.items()}


# A format's first function takes version 1 to version 2, and so on.
_STEPS: dict[Format, list[Callable[[Content], Content]]] = {
    "shards": [_list_the_index, _rename_hears],
    "shard record": [_rename_hears],
    "model": [_unchanged, _rename_hears],
}
