import torch

from cpopt.heads import probes


def test_find_principal_axes_approximates_wide_covariance():
    width, generator = probes.MAX_EXACT_WIDTH + 200, torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    # Hidden states have a power-law spectrum, with a few far larger directions.
    spectrum = 1 / torch.arange(1.0, width + 1)
    spectrum[:3] *= 100
    covariance = rotation * spectrum @ rotation.T
    variances, axes = probes.find_principal_axes(covariance)
    torch.testing.assert_close(axes.T @ axes, torch.eye(probes.RANK), atol=1e-4, rtol=0)
    torch.testing.assert_close(axes.T @ covariance @ axes, variances.diag(), atol=1e-3, rtol=0)
    ratios = variances.flip(0) / spectrum[: probes.RANK]
    assert ratios.mean() > 0.98
    assert ratios.min() > 0.85
