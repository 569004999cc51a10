"""Reading text and JSON, with clear errors."""

import getpass
import hashlib
import json
import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from eventcap.core.errors import URL_PARTS, EventcapError

MOST_BYTES = 10**9  # the size limit for a file that is read whole
MOST_NESTING = 32


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            content = b"" if size > MOST_BYTES else file.read(size or MOST_BYTES + 1)
    except OSError as error:
        is_url = URL_PARTS.match(path.as_posix())
        cause = "it is a URL, and only a local file is read here. Download it" if is_url else error.strerror
        raise EventcapError(f"Cannot read {path}: {cause}.") from None
    if max(size, len(content)) > MOST_BYTES:
        raise EventcapError(f"{path} is larger than the limit of {MOST_BYTES / 1e9:g} GB. Split it up.")
    return content


def file_checksum(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise EventcapError(f"Cannot read {file}: {error.strerror}.") from None


def decode(content: bytes, source: object, first_line: int = 1) -> str:
    """Decode UTF-8, -16 or -32, with or without a byte-order mark. Every line ends in a plain \\n."""
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = first_line + content.count(b"\n", 0, error.start)
        raise EventcapError(
            f"{source} is not text but binary data, as a compressed file or a workbook is. Give plain text."
            if b"\0" in content
            else f"{source} is not text in UTF-8 or UTF-16, from line {line} on. Save it as UTF-8."
        ) from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_records(path: Path) -> list[dict[str, Any]]:
    """Read the records of a JSON Lines log. A log that does not exist yet has none."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        # Skip broken lines: a kill can cut one short, and a node's crash can fill the last ones with zeros.
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def parse_json(text: str, source: object) -> Any:
    """Parse JSON, and name `source` in errors. A repeated key is refused, since a value would be lost."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise EventcapError(f"{source} has the key '{key}' twice in one object. Keep one of them.")
        return mapping

    try:
        content = json.loads(text, object_pairs_hook=unique_keys)
        if not _nested_too_deeply(content):
            return content
    except RecursionError:
        pass
    except ValueError as error:
        raise EventcapError(f"{source} is not valid JSON: {error}.") from None
    raise EventcapError(f"{source} is nested too deeply: the limit is {MOST_NESTING} levels.")


def _nested_too_deeply(content: Any) -> bool:
    level: list[Any] = [[content]]
    for _ in range(MOST_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


def json_bytes(value: object, indent: int | None = None) -> bytes:
    # backslashreplace writes a lone surrogate, which UTF-8 cannot encode, as the JSON escape it came from.
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace") + b"\n"


def cache_folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return Path(tempfile.gettempdir()) / f"eventcap-cache-{user}"
