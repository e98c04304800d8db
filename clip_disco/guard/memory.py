"""The descriptors of recent queries, and the rule that refuses a new one."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from clip_disco.config.use import GuardSettings
from clip_disco.guard.journal import Journal
from clip_disco.guard.likeness import TIERS, Likeness


class Memory:
    """A ring of the latest queries, refused ones too. Every one is compared: an index could miss a near-duplicate."""

    def __init__(self, likeness: Likeness, settings: GuardSettings, journal: Journal, name: str = "") -> None:
        self._likeness, self._settings, self._journal, self._topic = likeness, settings, journal, f"queries_{name}"
        width, capacity = likeness.whitening.shape[1], settings.capacity
        self._record = np.dtype([("time", "<f8"), ("scope", "<i8"), ("descriptor", "<f2", width)])
        # Half precision halves the search too, which waits for the memory bus. Pages are taken as they are written.
        self._descriptors = np.empty((capacity, width), np.float16)
        self._times, self._scopes, self._added = np.empty(capacity), np.empty(capacity, np.int64), 0
        self.lifetime = settings.seconds
        self._sync([])

    def __len__(self) -> int:
        return int(self._is_live().sum())

    def now(self) -> float:
        return time.time()

    def refuses(self, descriptors: Tensor, scopes: Sequence[int]) -> list[bool]:
        """Judge each query by all before it, those of the same batch too, and remember it."""
        records = self._records(descriptors, scopes)
        self._sync([record.tobytes() for record in records])
        verdicts, baselines = [], self._likeness.baselines(descriptors).tolist()
        for place, (descriptor, scope) in enumerate(zip(descriptors.half(), scopes, strict=True)):
            verdicts.append(self._is_over_limit(descriptor, baselines[place], scope))
            self._add(records[place : place + 1])
        return verdicts

    def remember(self, descriptors: Tensor) -> None:
        """Without judging them, in the scope of all keys, and in this process only."""
        self._add(self._records(descriptors, [0] * len(descriptors)))

    def traffic(self, counted: np.ndarray) -> int:
        """How many queries the thresholds allow for."""
        return int(np.count_nonzero(counted))

    def _is_over_limit(self, descriptor: Tensor, baseline: float, scope: int) -> bool:
        counted, limit = self._is_live(), self._settings.limit
        counted &= self._scopes[: len(counted)] == scope
        thresholds = self._likeness.thresholds(baseline, limit, self.traffic(counted))
        with torch.autocast("cpu", enabled=False):  # this may run inside a bf16 pass
            cosines = torch.mv(torch.from_numpy(self._descriptors[: len(counted)]), descriptor).float().numpy()
        near = cosines[counted & (cosines > min(thresholds))]
        return any((near > threshold).sum() >= tier * limit for tier, threshold in zip(TIERS, thresholds, strict=True))

    def _is_live(self) -> np.ndarray:
        return self._times[: self._added] > self.now() - self.lifetime

    def _records(self, descriptors: Tensor, scopes: Sequence[int]) -> np.ndarray:
        records = np.empty(len(descriptors), self._record)
        records["time"], records["scope"], records["descriptor"] = self.now(), scopes, descriptors.half().numpy()
        return records

    def _sync(self, records: list[bytes]) -> None:
        for page in self._journal.sync(self._topic, records, self._settings.capacity, self._settings.seconds):
            self._add(np.frombuffer(b"".join(page), self._record))

    def _add(self, records: np.ndarray) -> None:
        records = records[-len(self._times) :]
        places = (self._added + np.arange(len(records))) % len(self._times)
        self._times[places], self._scopes[places] = records["time"], records["scope"]
        self._descriptors[places] = records["descriptor"]
        self._added += len(records)
