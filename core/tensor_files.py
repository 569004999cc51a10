"""Moved. This module goes once nothing imports it."""

from eventcap.core.tensors import write_tensors  # noqa: F401
