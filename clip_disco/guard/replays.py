"""The answers that the very same pixels get again. Nothing else may be answered from memory.

If a near-duplicate were, an attacker could plant a wrong answer for somebody else's image.
"""

import hashlib
import struct
import time
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from clip_disco.config.use import GuardSettings
from clip_disco.guard.journal import Journal

HEAD = struct.Struct("<16sd")  # the pixels' hash and the time; the logits follow
MOST_BYTES, BYTES_BESIDE_LOGITS = 2**27, 256


def pixel_hash(image: Tensor, scope: int) -> bytes:
    """A cryptographic one: a collision would give one image another's answer."""
    found = hashlib.sha256(struct.pack("<q", scope))
    found.update(image.detach().cpu().contiguous().numpy().data)
    return found.digest()[:16]


class Replays:
    """An answer that has been forgotten is drawn afresh, and then counts against the limit like any other."""

    def __init__(self, settings: GuardSettings, journal: Journal, name: str = "") -> None:
        self._settings, self._journal, self._topic = settings, journal, f"answers_{name}"
        self._records: OrderedDict[bytes, bytes] = OrderedDict()
        self.add({})

    def get(self, key: bytes) -> Tensor | None:
        record = self._records.get(key)
        if record is None or self._has_expired(record):
            return None
        return torch.from_numpy(np.frombuffer(record, "<f4", offset=HEAD.size).copy())

    def add(self, answers: Mapping[bytes, Tensor]) -> None:
        """And take in those of the other replicas."""
        records = [
            HEAD.pack(key, time.time()) + logits.numpy().astype("<f4").tobytes() for key, logits in answers.items()
        ]
        keep = self._most(records[0]) if records else 0
        for page in self._journal.sync(self._topic, records, keep, self._settings.seconds):
            self._keep(page)
        self._keep(records)

    def _keep(self, records: list[bytes]) -> None:
        for record in records:
            key, _ = HEAD.unpack_from(record)
            if key not in self._records or self._has_expired(self._records[key]):  # of two replicas the first stands
                self._records[key] = record
                self._records.move_to_end(key)
            if len(self._records) > self._most(record):
                self._records.popitem(last=False)

    def _most(self, record: bytes) -> int:
        return min(self._settings.capacity, MOST_BYTES // (len(record) + BYTES_BESIDE_LOGITS))

    def _has_expired(self, record: bytes) -> bool:
        return HEAD.unpack_from(record)[1] <= time.time() - self._settings.seconds
