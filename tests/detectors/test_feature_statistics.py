import pytest
import torch
from torch.testing import assert_close

from fsdet.detectors.faster_rcnn.feature_statistics import fit_statistics


def test_sampled_features_match_fitted_mean_and_covariance():
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0, 2]).repeat_interleave(torch.tensor([1000, 3000]))
    features = torch.randn(4000, 6, generator=generator) @ torch.rand(6, 6, generator=generator)
    features += labels[:, None]
    sampled, sampled_labels = fit_statistics(features, labels, 2).sample_features(40_000, generator)
    assert sampled_labels.bincount().tolist() == pytest.approx([10_000, 0, 30_000], rel=0.03)
    for class_index in (0, 2):
        actual, expected = sampled[sampled_labels == class_index], features[labels == class_index]
        assert_close(
            (actual.mean(0), actual.T.cov()),
            (expected.mean(0), expected.T.cov()),
            atol=0.15,
            rtol=0,
        )


@pytest.mark.parametrize(("count", "channels"), [(1, 200), (20, 200), (31, 8), (31, 50)])
def test_covariance_is_exact_with_few_features(count, channels):
    features = torch.randn(count, channels, generator=torch.Generator().manual_seed(0))
    statistics = fit_statistics(features, torch.zeros(count, dtype=torch.long), 1)
    directions = statistics.directions[0]
    assert_close(directions.T @ directions, features.T.cov(correction=0), atol=1e-5, rtol=0)
    assert statistics.deviations.max() < 1e-3
