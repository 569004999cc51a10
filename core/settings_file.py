"""The one reader of the YAML that users write: configs, sweeps, and the values of --set and --values.

YAML guesses a type from a value's look: `no` is false, `010` is 8 and `1:30` is 90. Here such values stay
text, and the setting that receives one decides what it means (see `Settings`).
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from eventcap.core.errors import EventcapError
from eventcap.core.settings import MOST_LEVELS

_MOST_CHARACTERS = 2_000_000  # the size limit of a file, with every alias expanded
_CHARACTERS_A_VALUE = 10  # added for each value on top of its text, so that empty values count too
_TAG = "tag:yaml.org,2002:"
# Patterns of the unquoted values that have only one meaning. 1.000 is left out, as it may mean a thousand.
_UNAMBIGUOUS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?([0-9][0-9_]*\.(?!000$)[0-9_]*|\.[0-9]+)([eE][-+][0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + kind, re.compile(rf"({pattern})\Z")) for kind, pattern in _UNAMBIGUOUS.items()]
    }
    _characters = 0

    def plain_value(self, node: yaml.Node, level: int = 0) -> Any:
        """Convert a node to dicts, lists and scalars. The size and depth limits apply to expanded aliases."""
        self._characters += _CHARACTERS_A_VALUE + len(node.value)
        if self._characters > _MOST_CHARACTERS:
            raise _fault("it is too large for settings, once its aliases are written out", node)
        if level > MOST_LEVELS:
            raise _fault(f"it is nested more than {MOST_LEVELS} levels deep", node)
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, level)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return [self.plain_value(item, level + 1) for item in node.value]
        if not isinstance(node, yaml.ScalarNode) or kind not in ("str", "null", "bool", "int", "float"):
            raise _fault(f"settings take no values of the type {kind}", node)
        try:
            return self.construct_object(node)
        except (ValueError, LookupError):
            raise _fault(f"{node.value!r:.60} is no {kind}", node) from None

    def _mapping(self, node: yaml.MappingNode, level: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, content in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a setting's name should be text", key)
            self._characters += len(key.value)
            value = self.plain_value(content, level + 1)
            if key.tag == _TAG + "merge":
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _fault("<< should be followed by an alias of settings", key)
                    merged = other | merged
            elif key.value in own:
                raise _fault(f"{key.value} is given twice", key)
            else:
                own[key.value] = value
        return merged | own


def _fault(problem: str, node: yaml.Node) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse_yaml(text: str | bytes, source: str | Path) -> Any:
    """Parse YAML into plain values. An error names `source`, the file or flag that the text came from."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        return loader.plain_value(node) if node else None
    except RecursionError:
        fault = f"it is nested more than {MOST_LEVELS} levels deep"
    except yaml.MarkedYAMLError as error:
        fault = ", ".join(filter(None, (error.context, error.problem)))
        if mark := error.problem_mark:
            fault += f" (line {mark.line + 1}, column {mark.column + 1})"
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # a bad escape raises the last two
        fault = str(error).splitlines()[0]
    raise EventcapError(f"{source} is not valid YAML: {fault}.")


def read_settings_file(path: Path) -> dict[str, Any]:
    try:
        content = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise EventcapError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(content, dict | None):
        raise EventcapError(f"{path} should hold settings by name, as a run's config.yaml does.")
    return content or {}
