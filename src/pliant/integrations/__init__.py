"""Plugs pliant into model libraries. None of them is imported until it is asked for."""

from . import flash_attn, transformers

__all__ = ["flash_attn", "transformers"]
