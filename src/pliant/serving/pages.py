"""Decides which pages a sequence gets. It runs on the host, and knows nothing of tensors."""

from collections.abc import Iterable


class OutOfPagesError(RuntimeError):
    """The cache has too few free pages. Nothing has been changed."""


class Allocator:
    """Counts each page's users, and keeps a sequence's pages together in *groups* for as long as it can.

    A prompt's tile is longer than a small page, and reads all the pages under it. Were those to belong to different
    sequences, as they would if a batch took its pages in turn, most of what it read would be thrown away.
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
        """A page for the sequence whose last one is `previous`."""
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
        """Returns those that nobody uses any longer."""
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
