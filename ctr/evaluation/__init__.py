"""Offline evaluation of click probabilities, from this library's models or any other tool."""

import lazy_loader

# The exports in __init__.pyi load on first use, so that `ctr.evaluation.metrics` imports without scipy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
