"""What a serving loop needs around attention: a paged cache, packed sequences, and merging of partial results."""

from .merging import merge
from .paged_cache import PagedCache
from .pages import OutOfPagesError
from .step import Step
from .varlen import VarlenPlan, varlen_attention

__all__ = ["OutOfPagesError", "PagedCache", "Step", "VarlenPlan", "merge", "varlen_attention"]
