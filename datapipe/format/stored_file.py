"""A file of a dataset, as its manifest describes it."""

from dataclasses import dataclass

from datapipe.errors import DataError
from datapipe.format.framing import crc32c
from datapipe.storage import join, store_for

REMEDY = "Copy the dataset again or convert it anew; `datapipe verify` lists all that is damaged."
_READ_BYTES = 16 << 20


class DamageError(DataError):
    """A stored file is not what the manifest says. `problem` is the message without its remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. {REMEDY}"


@dataclass(frozen=True)
class StoredFile:
    """A file's name in its folder, its bytes, their checksum, and how many records or entries it holds."""

    name: str
    size: int
    crc32c: int
    records: int

    def __post_init__(self) -> None:
        if not all(type(value) is int and value >= 0 for value in (self.size, self.crc32c, self.records)):
            raise ValueError(f"the entry of {self.name} is not made of whole numbers")

    def find_damage(self, folder: str, *, thorough: bool = True) -> str | None:
        """What is wrong with the file, if anything. Unless `thorough`, only its size is looked at."""
        path = join(folder, self.name)
        stat = store_for(path).stat(path)
        if stat is None:
            return f"{path} is missing"
        if stat.size != self.size:
            state = "truncated" if stat.size < self.size else "too long"
            return f"{path} is {state}: it has {stat.size:,} bytes, not {self.size:,}"
        if thorough and checksum_of(path, self.size) != self.crc32c:
            return altered(path)
        return None

    def check_size(self, folder: str) -> None:
        """Raises if the file is missing or of another size."""
        problem = self.find_damage(folder, thorough=False)
        if problem:
            raise DamageError(problem)

    def read(self, folder: str) -> bytes:
        """The whole file, checked."""
        self.check_size(folder)
        path = join(folder, self.name)
        data = read_present(path, 0, self.size)
        if crc32c(data) != self.crc32c:
            raise DamageError(altered(path))
        return data


def read_present(path: str, start: int = 0, size: int | None = None) -> bytes:
    """Reads a file that was there a moment ago."""
    try:
        return store_for(path).read(path, start, size)
    except FileNotFoundError:
        raise vanished(path) from None


def vanished(path: str) -> DataError:
    return DataError(
        f"{path} has just vanished: it is being replaced or removed. Try again once that has ended."
    )


def altered(path: str) -> str:
    return f"{path} is altered: its checksum is not the manifest's"


def checksum_of(path: str, size: int) -> int:
    """The CRC-32C of a file's first `size` bytes."""
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = crc32c(read_present(path, start, min(_READ_BYTES, size - start)), checksum)
    return checksum
