"""Exhaustive tuning for ONNX Runtime's MIGraphX provider that happens, is checked and is kept."""

from lanewise_migraphx.errors import Error, InputError, ProviderError, SessionWarning, StoreError
from lanewise_migraphx.multi import MultiSession, multi_session
from lanewise_migraphx.search.report import Report
from lanewise_migraphx.search.tuning import tune
from lanewise_migraphx.sessions import session

__all__ = [
    "Error",
    "InputError",
    "MultiSession",
    "ProviderError",
    "Report",
    "SessionWarning",
    "StoreError",
    "multi_session",
    "session",
    "tune",
]
