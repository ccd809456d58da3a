"""Muon: its rule, its Newton-Schulz iteration, and its split of a model's weights."""

from .optimizer import Muon

__all__ = ["Muon"]
