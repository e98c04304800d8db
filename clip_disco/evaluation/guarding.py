"""Put a guard between an attack and its model.

Each attacked image meets a memory of its own, which holds honest traffic. In a shared one, the probes of different
images would count against one another, which an opponent who takes his time need not suffer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clip_disco.attacks.gate import Gate
from clip_disco.attacks.oracle import Oracle
from clip_disco.config.use import GuardLimits, GuardSettings
from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco, PublicBackbone
from clip_disco.fingerprints import digest
from clip_disco.guard.blacklight import Blacklight
from clip_disco.guard.guard import Guard
from clip_disco.guard.journal import Journal
from clip_disco.guard.likeness import Likeness
from clip_disco.guard.memory import Memory


class GuardedRun(Gate, ABC):
    """Of one batch. It keeps what the harness needs to know and the attack must not change."""

    replays = True

    def __init__(self, model: Defence, oracle: Oracle, photos: Tensor, reveal: Callable[[Tensor], Tensor]) -> None:
        super().__init__(oracle.clean)
        self.model, self.photos, self._oracle, self._reveal = model, photos, oracle, reveal
        self._clean, self._balls = oracle.clean.clone(), list(oracle.balls)
        self.answered = torch.zeros_like(oracle.spent)  # but for those given again
        # For each ball: after how many queries a wrong answer within it could be replayed, and to which image.
        self.lost_after = torch.full((len(self._balls), len(self._clean)), torch.inf, device=self._clean.device)
        self.replayable = self._clean.repeat(len(self._balls), 1, 1, 1, 1)
        self._stand_ins = model.answers(self._clean, 1)[0].float()

    @abstractmethod
    def answer(self, indices: list[int], queries: Tensor) -> tuple[Sequence[Tensor | None], Sequence[bool]]:
        """Each query's logits, unless it is refused, and whether they were given before."""

    def ask(self, indices: Tensor, queries: Tensor, repeats: int) -> Tensor:
        """An attack that does not know the guard takes a refusal for an answer like the earlier ones."""
        return self._reveal(torch.stack([self._ask_once(indices, queries) for _ in range(repeats)]))

    def _ask_once(self, indices: Tensor, queries: Tensor) -> Tensor:
        answers, replayed = self.answer(indices.tolist(), queries)
        # A run in which no image comes twice is handled at once: row by row, the CPU would keep waiting for a GPU.
        runs = _without_repeats(indices.tolist())
        found = [self._record(indices[run], queries[run], answers[run], replayed[run]) for run in runs]
        return torch.cat(found) if found else self._stand_ins[:0]

    def _record(
        self, indices: Tensor, queries: Tensor, answers: Sequence[Tensor | None], replayed: Sequence[bool]
    ) -> Tensor:
        logits = self._stand_ins[indices]
        self.refused[indices] = self.refused.new_tensor([answer is None for answer in answers])
        if given := [row for row, answer in enumerate(answers) if answer is not None]:
            rows = indices.new_tensor(given)
            indices, shown = indices[rows], torch.stack([each for each in answers if each is not None]).to(logits)
            logits[rows] = shown
            self.answered[indices] += self.answered.new_tensor([not replayed[row] for row in given])
            is_wrong = self._oracle.goal.of(indices).is_met(shown)
            self._stand_ins[indices] = torch.where(is_wrong[:, None], self._stand_ins[indices], shown)
            if self.replays and len(wrong := is_wrong.nonzero().flatten()):
                self._note_wrong(indices[wrong], queries[rows[wrong]])
        return logits

    def _note_wrong(self, indices: Tensor, queries: Tensor) -> None:
        for place, ball in enumerate(self._balls):
            is_first = self.lost_after[place, indices].isinf() & ball.of(indices).holds(self._clean[indices], queries)
            lost = indices[is_first]
            self.lost_after[place, lost] = self._oracle.spent[lost].float()
            self.replayable[place, lost] = queries[is_first]
        self.is_lost = self.lost_after.isfinite().all(0)


def _without_repeats(values: list[int]) -> Iterator[slice]:
    """Consecutive slices, each as long as it can be without holding a value twice."""
    start, seen = 0, set[int]()
    for place, value in enumerate(values):
        if value in seen:
            yield slice(start, place)
            start, seen = place, set()
        seen.add(value)
    if values:
        yield slice(start, None)


class _CrowdedMemory(Memory):
    """Its clock counts queries, so that other images need not be sent to fill it. None of them is like a probe."""

    def __init__(self, likeness: Likeness, limits: GuardLimits, budget: int) -> None:
        self.clock = len(likeness.traffic)
        room = min(limits.capacity, self.clock + budget)
        super().__init__(likeness, GuardSettings(limit=limits.limit, capacity=room), Journal())
        self.lifetime = limits.capacity
        self.remember(likeness.traffic)

    def now(self) -> float:
        return self.clock

    def traffic(self, counted: np.ndarray) -> int:
        return int(min(self.clock, self.lifetime))


class _Memories:
    """One for each scope."""

    def __init__(self, memories: list[_CrowdedMemory]) -> None:
        self.each, self.turn = memories, 1

    def refuses(self, descriptors: Tensor, scopes: Sequence[int]) -> list[bool]:
        verdicts = []
        for descriptor, scope in zip(descriptors.split(1), scopes, strict=True):
            self.each[scope].clock += self.turn
            verdicts += self.each[scope].refuses(descriptor, [0])
        return verdicts


class _OurRun(GuardedRun):
    def __init__(self, rules: GuardRules, model: Defence, oracle: Oracle, reveal: Any) -> None:
        super().__init__(model, oracle, rules.photos, reveal)
        self.capacity, self._likeness = rules.limits.capacity, rules.likeness
        self._memories = _Memories([_CrowdedMemory(rules.likeness, rules.limits, oracle.budget) for _ in oracle.clean])
        self._guard = Guard(model, likeness=rules.likeness)
        self._guard.memory = self._memories  # type: ignore[assignment]

    def answer(self, indices: list[int], queries: Tensor) -> tuple[Sequence[Tensor | None], Sequence[bool]]:
        return self._guard.in_scopes(queries, indices)

    def work_in_turn(self, images: int) -> None:
        self._memories.turn = images

    def fill(self, indices: Tensor, count: int) -> None:
        for index in indices.tolist():
            self._memories.each[index].clock += count * self._memories.turn

    def describe(self, images: Tensor) -> Tensor:
        """He is given the whitening, which he could only estimate, and any network that is not a set."""
        network = self.model.network
        public = PublicBackbone(network.particles) if isinstance(network, Disco) else network
        return self._likeness.describe(self._likeness.features.read(self.model, images, public.with_hook)).to(
            images.device
        )


@dataclass(frozen=True)
class GuardRules:
    likeness: Likeness
    limits: GuardLimits
    photos: Tensor

    def identity(self) -> str:
        fit = self.likeness
        return digest(
            fit.whitening, fit.references, fit.traffic, fit.common, fit.slope, fit.ceiling, self.limits, self.photos
        )

    def open(self, model: Defence, oracle: Oracle, reveal: Any) -> GuardedRun:
        return _OurRun(self, model, oracle, reveal)


class _BlacklightRun(GuardedRun):
    replays = False  # it refuses the same pixels too

    def __init__(self, rules: BlacklightRules, model: Defence, oracle: Oracle, reveal: Any) -> None:
        super().__init__(model, oracle, rules.photos, reveal)
        self._memories = [rules.memory.branch() for _ in oracle.clean]

    def answer(self, indices: list[int], queries: Tensor) -> tuple[Sequence[Tensor | None], Sequence[bool]]:
        memories = [self._memories[index] for index in indices]
        passes = [
            not memory.refuses(memory.fingerprint(query)) for memory, query in zip(memories, queries, strict=True)
        ]
        logits = iter(self.model.answers(queries[passes], 1)[0] if any(passes) else ())
        return [next(logits) if is_answered else None for is_answered in passes], [False] * len(passes)


@dataclass(frozen=True)
class BlacklightRules:
    memory: Blacklight  # with honest traffic
    traffic: str
    photos: Tensor

    def identity(self) -> str:
        return digest(self.traffic, self.photos)

    def open(self, model: Defence, oracle: Oracle, reveal: Any) -> GuardedRun:
        return _BlacklightRun(self, model, oracle, reveal)
