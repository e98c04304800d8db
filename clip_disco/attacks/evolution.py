"""The evolution attacks: a sprint in the likeliest basis, a race among all bases, and a long run in the winner."""

import math
from abc import abstractmethod
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from clip_disco.attacks.base import ALL_STRATEGIES, Attack
from clip_disco.attacks.bases import tiles, usual_bases
from clip_disco.attacks.feedback import Feedback, LabelFeedback, ScoreFeedback
from clip_disco.attacks.norms import TINY, length, per_image
from clip_disco.attacks.populations import Directions, Population, Signs
from clip_disco.attacks.rng import Rng

SPRINT_SHARE, RACE_SHARE, REFINING_SHARE = 0.2, 0.3, 0.35  # the last is of what the first two leave
LONGEST_SPRINT, SPRINT_PACE = 30, 12  # in generations; the sprint learns as if it had only so many
SHORTEST_HEAT = 2
OWN_EVIDENCE = 0.3  # in choosing an image's basis; the rest is what the other images of the batch show
TRANSFERRED_START, FLAT_DRIFT = 1.0, 0.01


class Evolution(Attack):
    section = "evolution"

    population: Annotated[int, Field(ge=2)] = 10
    cells: PositiveInt = 14

    @abstractmethod
    def feedback(self, oracle: Any) -> Feedback: ...

    def run(self, oracle: Any, rng: Rng) -> None:
        if not len(oracle.active()):
            return
        feedback, clean, kind = self.feedback(oracle), oracle.clean, Signs if self.norm == "linf" else Directions
        search, everyone = _Search(oracle, feedback, self.population, rng), torch.ones_like(oracle.everyone).bool()
        entrants: list[Population] = [kind(basis, clean) for basis in usual_bases(clean, self.cells)]
        if (start := feedback.start()) is not None:
            carrier = start / per_image(length("linf", start).clamp_min(TINY))
            entrants.insert(0, kind(tiles(clean, self.cells, self.cells, carrier=carrier), clean, TRANSFERRED_START))

        total = search.generations_left()
        heat = max(int(RACE_SHARE * total / (2 * len(entrants))), SHORTEST_HEAT)
        has_race = 2 * heat * len(entrants) <= total / 2
        sprint = min(max(math.ceil(SPRINT_SHARE * total), SPRINT_PACE), LONGEST_SPRINT)
        # The sprinter runs apart from its twin in the race, so that all are compared at the same age.
        sprinter = entrants[0].reopened(entrants[0].basis, keeps=1.0)
        patient = None if start is None else 2 * total  # hasty steps would spoil a transferred start
        search.run({sprinter: everyone}, sprint, pace=patient or SPRINT_PACE)
        winners = search.race(entrants, heat) if has_race else {entrants[0]: everyone}
        entrants[0].centre += sprinter.centre

        winners = {population.reopened(population.basis): images for population, images in winners.items()}
        search.run(winners, round((1 - REFINING_SHARE) * search.generations_left()), patient)
        finer = {population.reopened(population.basis.finer()): images for population, images in winners.items()}
        while len(oracle.active()):
            search.run(finer, search.generations_left(), patient)


class _Search:
    def __init__(self, oracle: Any, feedback: Feedback, size: int, rng: Rng) -> None:
        self.oracle, self.feedback, self.size, self.rng = oracle, feedback, size, rng

    def generations_left(self) -> int:
        return math.ceil(int(self.oracle.left().max()) / (self.size + 1))

    def run(self, players: dict[Population, Tensor], generations: int, pace: int | None = None) -> None:
        """Each population works on the images of its mask. It learns as fast as suits a run of `pace` generations."""
        for _ in range(generations):
            for population, images in players.items():
                if len(indices := (images & (self.oracle.left() > 0)).nonzero().flatten()):
                    self._generation(population, indices, pace or self.feedback.slowness * generations)

    def race(self, entrants: list[Population], heat: int) -> dict[Population, Tensor]:
        """Successive halving, for each image. A few generations on one image say little, so the images confer."""
        playing = torch.ones(len(entrants), len(self.oracle.clean), dtype=torch.bool, device=self.oracle.clean.device)
        left = len(entrants)
        while left > 1 and len(self.oracle.active()):
            left = math.ceil(left / 3)
            self.run(dict(zip(entrants, playing, strict=True)), heat, pace=4 * heat)
            levels = torch.stack([self.feedback.level(population) for population in entrants]).nan_to_num(0, 0, 0)
            counted = playing & (self.oracle.left() > 0)
            behind = (levels - (levels * playing).sum(0) / playing.sum(0)) * playing
            behind /= behind.square().sum(0).sqrt().clamp_min(TINY)
            shared = (behind * counted).sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp_min(1)
            standing = (OWN_EVIDENCE * behind + (1 - OWN_EVIDENCE) * shared).masked_fill(~playing, torch.inf)
            playing = standing.argsort(dim=0, stable=True).argsort(0) < left
            heat *= 2
        return {population: images for population, images in zip(entrants, playing, strict=True) if images.any()}

    def _generation(self, population: Population, indices: Tensor, pace: int) -> None:
        # The last generation is smaller, and leaves a query for its result.
        left = self.oracle.left()[indices]
        if len(learning := indices[left > 2]):
            count = min(self.size, int(left[left > 2].min()) - 1)
            members, most = population.draw(learning, count, self.rng), self.oracle.questions_at_once(len(learning))
            losses = torch.cat([self.feedback.losses(population, learning, part) for part in members.split(most)])
            self.feedback.observe(population, learning, losses)
            weights = ((losses - losses.mean(0)) / losses.std(0).clamp_min(TINY)).to(members.dtype)
            weights[0] += FLAT_DRIFT * ~weights.any(0)  # where the model is flat, any direction beats standing still
            population.learn(learning, (weights[:, :, None, None, None] * members).mean(0), pace)
        if len(indices := indices[self.oracle.can_ask(indices)]):
            self.feedback.offer(population, indices)


class EvolutionLinf(Evolution):
    name = "evolution-linf"
    strategies = ALL_STRATEGIES - {"remeasure", "reverse"}

    def feedback(self, oracle: Any) -> Feedback:
        return ScoreFeedback(oracle)


class EvolutionL2(EvolutionLinf):
    name = "evolution-l2"
    norm = "l2"
    strategies = EvolutionLinf.strategies - {"large-steps"}  # its probes always leave the ball


class EvolutionLabels(Evolution):
    name = "evolution-labels"
    sees = "labels"
    can_target = False  # a random pattern seldom gives a chosen class, so the answers would teach nothing

    def feedback(self, oracle: Any) -> Feedback:
        return LabelFeedback(oracle)


class EvolutionLabelsL2(EvolutionLabels):
    name = "evolution-labels-l2"
    norm = "l2"
