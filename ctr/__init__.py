"""Click-through-rate prediction on CPUs: from a raw log to a stacked, calibrated model."""

import lazy_loader

__version__ = "0.3.0"

# The exports in __init__.pyi load on first use, so that `ctr --help` and `ctr predict` start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
