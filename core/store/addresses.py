"""Addresses of models in an MLflow store: models:/NAME/3, models:/NAME@ALIAS and runs:/RUN_ID/model."""

import re
from dataclasses import dataclass

from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath

RUN_ARTIFACT = "model"  # where a run keeps its model folder

# An address has one slash after the colon, so Path leaves it unchanged and it can stand in for a folder.
_MODEL = re.compile(r"models:/+([^/:@]+)(?:/0*([1-9][0-9]{0,8})|[/@](?i:latest)|@([\w-]+))/?")
_RUN = re.compile(rf"runs:/+([\w-]+)(?:/{RUN_ARTIFACT})?/?")


@dataclass(frozen=True)
class VersionAddress:
    """The address of a registered model. Without a version or an alias, it means the latest version."""

    name: str
    version: int | None = None
    alias: str | None = None

    def __str__(self) -> str:
        return f"models:/{self.name}" + (f"@{self.alias}" if self.alias else f"/{self.version or 'latest'}")


@dataclass(frozen=True)
class RunAddress:
    run_id: str

    def __str__(self) -> str:
        return f"runs:/{self.run_id}/{RUN_ARTIFACT}"


Address = VersionAddress | RunAddress


def is_address(model: AnyPath) -> bool:
    return str(model).startswith(("models:", "runs:"))


def parse_address(model: AnyPath) -> Address:
    if found := _MODEL.fullmatch(str(model)):
        return VersionAddress(found[1], int(found[2]) if found[2] else None, found[3])
    if found := _RUN.fullmatch(str(model)):
        return RunAddress(found[1])
    shown = re.sub(r"(?<=:/).*:.*@", "", str(model))  # it may be a URL with a password
    raise EventcapError(
        f"{shown} is not a model's address. "
        "Write models:/NAME/3, models:/NAME/latest, models:/NAME@ALIAS or runs:/RUN_ID/model."
    )
