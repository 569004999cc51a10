"""Moved. This module goes once nothing imports it."""

from eventcap.core.precision import captioning_in, check_precision, choose_dtype  # noqa: F401
