"""What a machine has: probes, the device catalogue, and descriptions that stand in for a probe.

This package knows nothing of engines.
"""

from rigfit.hardware.machine import Gpu, Machine

__all__ = ["Gpu", "Machine"]
