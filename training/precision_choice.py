"""Moved. This module goes once nothing imports it."""

from eventcap.core import precision
from eventcap.core.precision import is_wide  # noqa: F401
from eventcap.training.deepspeed_config import asked_precision


def choose_precision(settings, device, fast, wide):
    return asked_precision(settings.deepspeed) or precision.choose_precision(device, fast, wide)
