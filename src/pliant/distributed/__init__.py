"""Context parallelism: attention over a sequence that is spread across the ranks of a process group."""

from .context_parallel import ContextParallel

__all__ = ["ContextParallel"]
