"""Plugs pliant into model libraries. None of them is imported until it is asked for."""

from . import transformers

__all__ = ["transformers"]
