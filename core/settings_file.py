"""Reading the YAML that users write: configs and sweeps."""

from pathlib import Path
from typing import Any

import yaml

from eventcap.core.errors import EventcapError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """A repeated key is an error, since one of its values would be lost."""
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_settings_file(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise EventcapError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise EventcapError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise EventcapError(f"{path} should hold settings by name, as a run's config.yaml does.")
    return content or {}
