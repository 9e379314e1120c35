"""The default hhcr and PreparedGallery as the manual gives them: float64, dense, plain loops.

The constants are written out, so that changing one in the library is a decision made twice.
"""

import numpy as np
from scipy.special import expit, logsumexp

from tests.rerank.oracles import unit


def in_main_directions(x, fitted_to):
    if x.shape[1] <= 256:
        return x
    sums = np.stack([fitted_to[:, j::159].sum(axis=1) for j in range(159)], axis=1)
    spanning = fitted_to.T @ np.c_[np.ones(len(sums)), sums - sums.mean(axis=0)]
    spanning += 1e-5 * len(sums) * np.eye(*spanning.shape)
    return x @ np.linalg.svd(spanning, full_matrices=False)[0]


def breadth(x):
    variances = np.linalg.svd(x, compute_uv=False) ** 2
    return variances.sum() ** 2 / (variances**2).sum() if variances.any() else 1


def structure(x):
    return max(0, 1 - breadth(x) * (1 / len(x) + 1 / x.shape[1])) / (1 + (11 / breadth(x)) ** 4)


def inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values)


def listed(x, allowed):
    """A mask of each row's 32 nearest among those allowed."""
    s, mask = x @ x.T, np.zeros_like(allowed)
    for i, row in enumerate(allowed):
        mask[i, sorted(np.flatnonzero(row), key=lambda j: -s[i, j])[:32]] = True
    return mask


def mean_over(values, mask):
    return (values * mask).sum(axis=1) / mask.sum(axis=1)


def masked(values, mask):
    return np.where(mask, values, -np.inf)


def centres(x, is_query, cameras):
    """Each set less its own mean; each row's centre; and its share of its camera's mean."""
    own = unit(x - np.where(is_query[:, None], x[is_query].mean(0), x[~is_query].mean(0)))
    result, shares = np.zeros_like(x), np.ones(len(x))

    def blend(group, broader, other, prior, most=1):
        means = x[group].mean(axis=0), broader
        fits = [max((unit(x[group] - c) @ own[other].T).max(axis=1).mean(), 1e-6) for c in means]
        share = most * expit(prior + 42 * np.log(fits[0] / fits[1]))
        return share * means[0] + (1 - share) * broader, share

    for side in (is_query, ~is_query):
        prior = 4.6 + 4.8 * np.log(breadth(own[side]) / breadth(own[~side]))
        result[side] = broader = blend(side, x[~side].mean(axis=0), ~side, prior)[0]
        for camera in () if cameras is None else set(cameras[side]):
            group = side & (cameras == camera)
            most = group.sum() ** 2 / (group.sum() ** 2 + 20**2)
            result[group], shares[group] = blend(group, broader, ~side, 0.9, most)
    return own, result, shares


def hhcr(
    query,
    gallery,
    query_cameras=None,
    gallery_cameras=None,
    lam=None,
    centre=True,
    homogeneous=True,
    heterogeneous=True,
    whiten=True,
    hubs=True,
    anchor=True,
):
    whole, q = unit(np.concatenate([query, gallery])), len(query)
    x = in_main_directions(whole, whole[:q] if q >= max(1024, 4 * len(gallery)) else whole)
    items = np.arange(len(x))
    is_query = items < q
    cameras = None if query_cameras is None else np.r_[query_cameras, gallery_cameras]
    first, c, shares = centres(x, is_query, cameras) if centre else (unit(x), 0, np.ones(len(x)))
    z = p = unit(x - c)
    own = listed(first, (is_query[:, None] == is_query) & (items[:, None] != items))
    across = listed(p, is_query[:, None] != is_query)

    def similarities(mask):
        if cameras is None:
            return z @ z.T
        same = cameras[:, None] == cameras
        return z @ z.T - 0.15 * shares[:, None] * (same - mean_over(same, mask)[:, None])

    def weights(s, mask, bar, log_odds):
        theta = (1 - bar) * mean_over(s, mask) + bar * best
        return mask * expit(log_odds + 25 * (s - (theta[:, None] + theta) / 2))

    rounds = np.linspace([1, -6.7, -1.3], [0, -3.3, 1.7], 4)
    for index, (bar, log_odds, log_step) in enumerate(rounds):
        s_own, s_across = similarities(own), similarities(across)
        best = masked(s_across, across).max(axis=1)
        if index == 0:
            match = masked(s_across - best / 2, across).argmax(axis=1)
            agreeing = np.mean(match == match[masked(s_own, own).argmax(axis=1)])
            trust = (agreeing + 0.05) ** 2 / (np.mean(match[match] == items) + 0.05) / 0.125
            n = 1 / sum(np.mean(match[:q] == g) ** 2 for g in items[q:])
            n *= min(1, breadth(first[:q]) / breadth(first[q:]))
            n = 1 / (1 / n + centre * (p[:q].mean(axis=0) ** 2).sum())
            evidence, coverage = n / (n + 60), min(1, 2 * n / len(gallery))
            gap = np.mean(masked(s_own, own).max(axis=1) - best)
        w = weights(s_across, across, 0.5, log_odds)
        if homogeneous:
            v = weights(s_own, own, bar, log_odds + np.log(6 * trust / (6 + trust)))
            z = (z + v @ z) / (1 + v.sum(axis=1, keepdims=True))
            w = w / (1 + v.sum(axis=1))
        if heterogeneous:
            z = z + np.exp(log_step) * (w @ z) / (1 + w.sum(axis=1, keepdims=True))
        if whiten and index < 3:
            r = np.array([w[i] @ (p - p[i]) / (0.003 + w[i].sum()) for i in items])
            nuisance = r.T @ r / (r**2).sum() + 0.23 * p.T @ p / len(p)
            strength = 80 * evidence * coverage * structure(first[q:]) * np.exp(3.1 * gap)
            root = inverse_root(np.eye(x.shape[1]) + strength * nuisance)
            z, p = z @ root, unit(p @ root)
        z = unit(z)

    lam = 1 / (1 + trust * evidence) if lam is None else lam
    hubness = 0.18 * logsumexp(masked(p @ p.T, across) / 0.18, axis=1)
    cosines = whole @ whole.T
    rest = cosines - x @ x.T + anchor * 0.01 / evidence * (cosines - 1)
    score = (1 - lam) * z @ z.T + lam * (p @ p.T - hubs * coverage * hubness)
    return 1 - (score + rest / ((x - c) ** 2).sum(axis=1).mean())[:q, q:]


def prepared(
    query,
    gallery,
    gallery_cameras=None,
    centre=True,
    whiten=True,
    homogeneous=True,
    companions=True,
    anchor=True,
):
    whole, q = unit(np.concatenate([query, gallery])), len(query)
    rows = in_main_directions(whole, whole[q:])
    centred = rows - centre * rows[q:].mean(axis=0)
    x, others = centred[q:], ~np.eye(len(gallery), dtype=bool)
    p, evidence = unit(x), len(x) / (len(x) + 50)
    s = p @ p.T * others
    strength = (
        whiten
        * 160
        * structure(p)
        * evidence
        * np.exp(-1.6 * max(0, np.mean(s**3) / np.mean(s**2) ** 1.5))
    )
    root = inverse_root(np.eye(x.shape[1]) + strength * p.T @ p / len(p))
    z, mask, bias = unit(x @ root), listed(p, others), 0
    if gallery_cameras is not None:
        same = gallery_cameras[:, None] == gallery_cameras
        bias = -0.15 * (same - mean_over(same, mask)[:, None])
    for index in range(3):
        s = z @ z.T + bias
        level = mean_over(s, mask)
        if index == 0:
            clarity = breadth(p) * np.mean((masked(s, mask).max(axis=1) - level) / (1.001 - level))
        theta = level + 0.38 * (1 - level)
        w = mask * expit(1.3 * np.log(clarity / 75) + 13 * (s - (theta[:, None] + theta) / 2))
        if homogeneous:
            z = unit(z + w @ z)

    score = centred[:q] @ root @ z.T / np.sqrt(((x @ root) ** 2).sum(axis=1).mean())
    cosines = whole[:q] @ whole[q:].T
    rest = cosines - rows[:q] @ rows[q:].T + anchor * 0.37 / evidence**2 * (cosines - 1)
    score += rest / (x**2).sum(axis=1).mean()
    for row in score:
        best = row.argmax()
        row += companions * 0.3 * np.where(others[best], w[best], w[best].max())
    return 1 - score
