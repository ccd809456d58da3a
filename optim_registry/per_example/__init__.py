"""Per-example gradient statistics, without keeping per-example gradients."""

from .collector import Collector

__all__ = ["Collector"]
