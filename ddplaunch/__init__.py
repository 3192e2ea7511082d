"""Optional calls for training scripts. All of them work under any other launcher, or none."""

from .api import all_finite, any_rank, beat, phase, report

__all__ = ["all_finite", "any_rank", "beat", "phase", "report"]
__version__ = "0.1.0"
