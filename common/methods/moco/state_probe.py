"""How well a simulator's true state can be read from features, by a linear map."""

import numpy as np

PENALTIES = np.logspace(-3, 4, 15)


def explained(
    known: np.ndarray, states: np.ndarray, new: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """Return the R² of each number of the state on new frames, by a ridge on known ones."""
    from sklearn.linear_model import RidgeCV
    from sklearn.metrics import r2_score

    mean, scale = known.mean(0), known.std(0).mean() + 1e-9
    ridge = RidgeCV(PENALTIES, alpha_per_target=True).fit((known - mean) / scale, states)
    return r2_score(truth, ridge.predict((new - mean) / scale), multioutput="raw_values")


def state_metrics(
    known: np.ndarray, states: np.ndarray, new: np.ndarray, truth: np.ndarray
) -> dict[str, float]:
    """Name the R² of the numbers that are given and vary, counted from 0."""
    varies = np.isfinite(truth).all(0) & np.isfinite(states).all(0) & (np.ptp(truth, axis=0) > 0)
    if not varies.any() or not (np.isfinite(known).all() and np.isfinite(new).all()):
        return {}
    scores = explained(known.astype(float), states[:, varies], new, truth[:, varies])
    pairs = zip(np.flatnonzero(varies), scores.tolist(), strict=True)
    return {f"state_r2_{number}": score for number, score in pairs}
