"""Allocates pages to sequences. It runs on the host, and uses no tensors."""

from collections.abc import Iterable


class OutOfPagesError(RuntimeError):
    """The cache has too few free pages. Nothing has been changed."""


class Allocator:
    """Counts references to pages, and keeps a sequence's pages in contiguous groups where it can.

    A prefill tile spans several small pages, and reads them all. If they belonged to different sequences, as they
    would if a batch took its pages round-robin, most of that read would be wasted.
    """

    def __init__(self, pages: int, group_size: int) -> None:
        self.group_size = group_size
        self.users = [0] * pages
        self.free = set(range(pages))
        self.free_groups = dict.fromkeys(reversed(range(0, pages, group_size)))  # by first page; a stack with removal

    def require(self, pages: int) -> None:
        if pages > len(self.free):
            raise OutOfPagesError(f"this needs {pages} more pages, and {len(self.free)} of {len(self.users)} are free")

    def take(self, previous: int | None) -> int:
        """Allocates a page, next to `previous` if it can."""
        if previous is not None and (previous + 1) % self.group_size and previous + 1 in self.free:
            page = previous + 1
        elif self.free_groups:
            page = self.free_groups.popitem()[0]
        else:
            page = self.free.pop()
        self.free.discard(page)
        self.users[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1

    def release(self, pages: Iterable[int]) -> list[int]:
        """Releases pages, and returns those now free."""
        freed = []
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                freed.append(page)
        self.free.update(freed)
        for first in {page - page % self.group_size for page in freed}:
            if not any(self.users[first : first + self.group_size]):
                self.free_groups[first] = None
        return freed
