"""Moved. This module goes once nothing imports it."""

from eventcap.models.start import starting_model  # noqa: F401
