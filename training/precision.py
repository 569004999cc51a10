"""Moved. This module goes once nothing imports it."""

from eventcap.core.precision import LSTM, LossScale, computing_in, matrix_rate  # noqa: F401
