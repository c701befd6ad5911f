"""The weights file of a compiled model: an id, and then aligned blocks that the code indexes."""

import hashlib
import zlib

type Block = bytes | memoryview

_ALIGNMENT = 64  # a cache line; the id takes the first


class WeightsBuilder:
    """Collects the network plans, forests, matrices and self-test images of one model."""

    def __init__(self) -> None:
        self.size = _ALIGNMENT
        self._blocks: list[Block] = []

    def add_block(self, data: Block) -> int:
        """Append `data`, and return its offset in the file."""
        offset = self.size
        padding = bytes(-len(data) % _ALIGNMENT)
        self._blocks += data, padding
        self.size += len(data) + len(padding)
        return offset

    def compute_id(self) -> bytes:
        """Return the SHA-256 of the blocks."""
        digest = hashlib.sha256()
        for block in self._blocks:
            digest.update(block)
        return digest.digest()

    def get_parts(self, weights_id: bytes) -> list[Block]:
        """Return the contents of the file, in parts."""
        return [weights_id.ljust(_ALIGNMENT, b"\0"), *self._blocks]


def compute_crc32(parts: list[Block]) -> int:
    """Return the checksum that the self-test verifies."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
