"""Reads a folder of documents, and packs them into rows of bytes."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor


class CorpusError(Exception):
    pass


def read_documents(folder: Path | None) -> list[bytes]:
    """Every file under `folder` that is not hidden or empty. By default, the sources of Python's standard library."""
    return list(_read_files(folder).values())


def read_texts(folder: Path | None) -> list[str]:
    """The same documents for a tokenizer, which needs text. A file that is not UTF-8 is an error."""
    texts = []
    for path, document in _read_files(folder).items():
        try:
            texts.append(document.decode())
        except UnicodeDecodeError as error:
            raise CorpusError(f"{path} is not UTF-8 text, at byte {error.start}: convert it, or move it away") from None
    return texts


def _read_files(folder: Path | None) -> dict[Path, bytes]:
    if folder is None:
        paths = Path(sysconfig.get_path("stdlib")).glob("*.py")
    elif not folder.is_dir():
        raise CorpusError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    else:
        paths = (
            path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts)
        )
    documents = {path: text for path in sorted(paths) if path.is_file() and len(text := path.read_bytes()) > 1}
    if not documents:
        raise CorpusError(f"{folder} is empty: it holds no documents, that is, no visible file of two bytes or more")
    return documents


class Packer:
    """Fills rows with random stretches of documents, so that each batch has boundaries of its own."""

    def __init__(self, documents: list[bytes], longest_stretch: int) -> None:
        self.documents = [torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in documents]
        self.longest_stretch = longest_stretch

    def batch(self, rows: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """The bytes, the byte that follows each in its document, and the number of its stretch: `[rows, length]`."""
        stretches, missing = [], rows * length
        while missing:
            document = self.documents[_below(len(self.documents))]
            size = min(1 + _below(self.longest_stretch), len(document) - 1, missing)
            start = _below(len(document) - size)
            stretches.append(document[start : start + size + 1])
            missing -= size
        inputs, targets = torch.cat([x[:-1] for x in stretches]), torch.cat([x[1:] for x in stretches])
        numbers = torch.repeat_interleave(torch.tensor([len(x) - 1 for x in stretches]))
        return inputs.long().view(rows, length), targets.long().view(rows, length), numbers.int().view(rows, length)


def _below(limit: int) -> int:
    return int(torch.randint(limit, ()))
