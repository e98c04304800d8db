import numpy as np
import pytest
import torch
from scipy.stats import multinomial

from clip_disco.intervals import accuracy_estimate, paired_difference


@pytest.mark.parametrize("images", [12, 64])
def test_paired_intervals_cover_the_truth_even_where_few_images_flip(images):
    """Exactly, over all likely counts of gains and losses."""
    intervals = {}
    for gains, losses in np.ndindex(13, 13):
        if gains + losses <= images:
            differences = torch.tensor([1.0] * gains + [-1.0] * losses + [0.0] * (images - gains - losses))
            intervals[gains, losses] = paired_difference(differences, torch.zeros(images))
    for gain, loss in [(0.01, 0), (0.03, 0), (0.05, 0), (0.05, 0.01), (0.03, 0.03), (0.07, 0.02), (0, 0.04)]:
        covered = [counts for counts, found in intervals.items() if found.low <= gain - loss <= found.high]
        chances = multinomial.pmf(
            [(*counts, images - sum(counts)) for counts in covered], images, [gain, loss, 1 - gain - loss]
        )
        assert chances.sum() >= 0.95


def test_paired_intervals_cover_fractional_scores_with_a_rare_reversal():
    def covers():
        differences = torch.where(torch.rand(12) < 0.08, -1.0, 0.9 + 0.1 * torch.randint(2, (12,)))
        found = paired_difference(differences, torch.zeros(12))
        return found.low <= 0.92 * 0.95 - 0.08 <= found.high

    assert np.mean([covers() for _ in range(300)]) >= 0.95


def test_a_paired_interval_is_no_wider_than_it_must_be():
    flips = (torch.arange(64) < 20).double()
    assert paired_difference(flips, torch.zeros(64)).high == pytest.approx(accuracy_estimate(flips).high, abs=0.005)
    assert paired_difference(torch.ones(12), torch.zeros(12)).low == pytest.approx(2 * 0.025 ** (1 / 12) - 1, abs=0.02)
    many = paired_difference(torch.rand(5000), torch.rand(5000))
    assert many.high - many.low == pytest.approx(2 * 1.96 * (1 / 6 / 5000) ** 0.5, rel=0.1)
