"""Conformal option sets from arrays of scores or features. Higher scores are better."""

from typing import TYPE_CHECKING

from cpopt.lazy import lazy_exports

if TYPE_CHECKING:
    from cpopt.calibrators import SplitCalibrator, StratifiedCalibrator
    from cpopt.conformity import APS, LAC, RAPS, SAPS
    from cpopt.drift import DriftTest
    from cpopt.estimator import CPOpt
    from cpopt.features import Features
    from cpopt.quantiles import conformal_threshold, weighted_threshold
    from cpopt.surrogates import Objective

__all__ = [
    "APS",
    "LAC",
    "RAPS",
    "SAPS",
    "CPOpt",
    "DriftTest",
    "Features",
    "Objective",
    "SplitCalibrator",
    "StratifiedCalibrator",
    "conformal_threshold",
    "weighted_threshold",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "calibrators": ["SplitCalibrator", "StratifiedCalibrator"],
        "conformity": ["APS", "LAC", "RAPS", "SAPS"],
        "drift": ["DriftTest"],
        "estimator": ["CPOpt"],
        "features": ["Features"],
        "quantiles": ["conformal_threshold", "weighted_threshold"],
        "surrogates": ["Objective"],
    },
)
