"""What a set remembers of its images, in a size that does not grow past 1.3 MB."""

import base64
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from clip_disco.config.reading import Settings
from clip_disco.errors import DiscoError

if TYPE_CHECKING:  # it imports `datasets`, which a set that only answers does without
    from clip_disco.data.labelled import LabelledImages

BITS = 6_800_000  # with the adapters and head of 1,000 classes, still under 1% of ViT-B/32's checkpoint
PROBES = 4
MOST_CLEARED = 8000
ROLES = ("train", "validation", "test")


class SeenImages(Settings):
    """A Bloom filter of files and their roles: it never misses one, but when it is full it finds some too many."""

    bits: str
    cleared: str  # the keys of held-out images that the filter takes for training images
    pinned: bool = False  # whether roles come from here, as the dividing rule gives others

    @classmethod
    def of(cls, roles: dict[str, LabelledImages], earlier: Self | None = None, pinned: bool = False) -> Self:
        """No held-out image may be a training image, here or in `earlier`."""
        bits = earlier._filter() if earlier else np.zeros(BITS, bool)
        for role, images in roles.items():
            bits[_places(images.keys(), role)] = True
        held_out = np.concatenate([roles[role].keys() for role in ("test", "validation")])
        cleared = held_out[bits[_places(held_out, "train")].all(0)][:MOST_CLEARED]
        return cls(bits=_packed(np.packbits(bits)), cleared=_packed(cleared.astype("<u8")), pinned=pinned)

    def has(self, images: LabelledImages, role: str) -> np.ndarray:
        found = self._filter()[_places(images.keys(), role)].all(0)
        return found & ~np.isin(images.keys(), _unpacked(self.cleared, "<u8")) if role == "train" else found

    def joined(self, others: Iterable[Self]) -> Self:
        """For particles of several sets: what any of them trained on is a training image."""
        joined = self
        for other in others:
            joined = joined.model_copy(
                update={"bits": _packed(np.packbits(joined._filter() | other._filter())), "cleared": ""}
            )
        return joined

    def _filter(self) -> np.ndarray:
        if len(bits := np.unpackbits(_unpacked(self.bits, "u1"))) != BITS:
            raise DiscoError("The set's record of its images is cut short")
        return bits.view(bool)


def _places(keys: np.ndarray, role: str) -> np.ndarray:
    """[PROBES, images], by double hashing."""
    probes = np.arange(PROBES, dtype=np.uint64)[:, None] + PROBES * ROLES.index(role)
    return ((keys >> 32) + probes * (keys % 2**32)) % BITS


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), BITS // 8), dtype)
    except (ValueError, zlib.error) as error:
        raise DiscoError(f"The set's record of its images is damaged: {error}") from None
