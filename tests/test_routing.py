import copy
import random
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from clip_disco.defences.routing import SubsetRouter


def drawn(router, images):
    return [tuple(members) for members in router.draw(images).T.tolist()]


def test_draws_are_uniform_and_independent_inside_a_batch():
    subsets = drawn(SubsetRouter(5, 2, seed=0), 40_000)
    assert set(subsets) == set(combinations(range(5), 2))
    assert chisquare(list(Counter(subsets).values())).pvalue > 0.001
    neighbours = Counter(zip(subsets[::2], subsets[1::2], strict=True))
    assert len(neighbours) == 100 and chisquare(list(neighbours.values())).pvalue > 0.001


def test_draws_from_the_operating_system_are_uniform():
    counts = Counter(drawn(SubsetRouter(5, 2), 40_000))
    assert len(counts) == 10 and chisquare(list(counts.values())).pvalue > 1e-9


def test_with_replacement_a_fifth_of_2_of_5_draws_are_one_particle():
    first, second = SubsetRouter(5, 2, replacement=True, seed=0).draw(40_000)
    assert (first == second).float().mean() == pytest.approx(0.2, abs=0.01)


def test_only_a_seed_of_its_own_fixes_the_draws():
    def draws(router):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        return drawn(router, 64)

    router = SubsetRouter(5, 2)
    assert draws(SubsetRouter(5, 2)) != draws(SubsetRouter(5, 2))
    assert draws(copy.deepcopy(router)) != draws(router)
    assert draws(SubsetRouter(5, 2, seed=0)) == draws(SubsetRouter(5, 2, seed=0)) != draws(SubsetRouter(5, 2, seed=1))


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_expected_accuracy_equals_trying_every_draw(size, replacement):
    labels = torch.randint(6, (60,))
    # Whole numbers, so that ties are common and sums are exact.
    logits = (2 * torch.randn(5, 60, 6) + 4 * torch.eye(6)[labels]).round()
    draws = product(range(5), repeat=size) if replacement else combinations(range(5), size)
    expected = torch.stack([logits[list(draw)].sum(0).argmax(-1) == labels for draw in draws]).double().mean(0)
    torch.testing.assert_close(SubsetRouter(5, size, replacement).expected_accuracy(logits, labels), expected)


def test_5_of_40_is_exact_and_20_of_40_is_sampled():
    logits = torch.tensor([[1.0, 0.0]]).repeat(40, 1, 1)
    logits[7, 0, 1] = 100  # wrong just when particle 7 is drawn
    listed, sampled = SubsetRouter(40, 5), SubsetRouter(40, 20, seed=0)
    assert listed.is_listable and not sampled.is_listable
    assert listed.expected_accuracy(logits, torch.tensor([0]), draws=1).item() == pytest.approx(35 / 40, abs=1e-9)
    assert sampled.expected_accuracy(logits, torch.tensor([0]), draws=4000).item() == pytest.approx(0.5, abs=0.03)


def test_an_answer_with_a_nan_is_wrong():
    logits = torch.tensor([[[1.0, 0.0]], [[torch.nan, 0.0]]])
    assert SubsetRouter(2, 1).expected_accuracy(logits, torch.tensor([0])).item() == 0.5
