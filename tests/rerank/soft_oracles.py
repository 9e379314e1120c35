"""The default hhcr and PreparedGallery as the manual gives them: float64, dense, plain loops.

The constants are written out, so that changing one in the library is a decision made twice.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from tests.rerank.oracles import unit

COPY = 0.06
PRIOR, FIT, CROWD = 11.5, 36, 9
TRUST = 13.0
ENOUGH_PEOPLE = 60.0
FIRST_ODDS = 7.5e-4
BOLDER = 3.2
SHARPNESS = 25.0
STEP = 245.0
WHITENING = 150.0
HUB_SOFTNESS = 2 / SHARPNESS
FEW_PEOPLE = 2.2


def frame(*sets):
    """Columns that span the main directions, and the radius of a copy."""
    x, radius = np.concatenate(sets), COPY * np.sqrt(1 - sets[0].mean(0) @ sets[-1].mean(0))
    if x.shape[1] <= 256:
        return np.eye(x.shape[1]), radius
    sums = np.stack([x[:, j::159].sum(axis=1) for j in range(159)], axis=1)
    spanning = x.T @ np.c_[np.ones(len(sums)), sums - sums.mean(axis=0)]
    spanning += 1e-5 * len(sums) * np.eye(*spanning.shape)
    return np.linalg.svd(spanning, full_matrices=False)[0], radius


def likeness(x, radius):
    return np.clip(1 - (1 - unit(x) @ unit(x).T) / radius, 0, 1)


class Side(NamedTuple):
    x: np.ndarray
    u: np.ndarray

    def mean(self, values):
        return np.average(values, axis=0, weights=self.u)

    @property
    def centred(self):
        return self.x - self.mean(self.x)

    @property
    def variance(self):
        return self.mean((self.centred**2).sum(axis=1))

    @property
    def breadth(self):
        variances = np.linalg.svd(unit(self.centred) * np.sqrt(self.u)[:, None])[1] ** 2
        return min(variances.sum() ** 2 / (variances**2).sum(), self.u.sum())

    @property
    def structure(self):
        return max(0, 1 - self.breadth * (1 / self.u.sum() + 1 / self.x.shape[1]))

    def fit(self, rows, other):
        s = rows @ unit(other.centred).T
        high, low = (abs(self.mean(end)) + 1e-3 for end in (s.max(axis=1), s.min(axis=1)))
        return high / low


def side_of(x, radius):
    return Side(x, 1 / likeness(x, radius).sum(axis=1))


def inverse_root(matrix):
    values, vectors = np.linalg.eigh(np.eye(len(matrix)) + matrix)
    return vectors / np.sqrt(values)


def listed(x, allowed):
    """A mask of each row's 32 nearest among those allowed."""
    s, mask = x @ x.T, np.zeros_like(allowed)
    for i, row in enumerate(allowed):
        mask[i, sorted(np.flatnonzero(row), key=lambda j: -s[i, j])[:32]] = True
    return mask


def mean_over(values, counts):
    return (values * counts).sum(axis=1) / counts.sum(axis=1)


def masked(values, counts):
    return np.where(counts > 0, values, -np.inf)


def weights(s, counts, theta, odds, sharpness):
    return counts * expit(np.log(odds) + sharpness * (s - (theta[:, None] + theta) / 2))


def nuisance(p, u, w):
    r = np.array([np.average(p, axis=0, weights=row) for row in w]) - p
    scatter = sum(count * np.outer(row, row) for count, row in zip(u, r, strict=True))
    return scatter / np.trace(scatter)


def discount(cameras, counts):
    same = cameras[:, None] == cameras
    return 0.15 * (same - mean_over(same, counts)[:, None])


def share(group, broader, other, crowd):
    fit, broader_fit = (group.fit(x, other) for x in (group.centred, group.x - broader))
    return expit(PRIOR + FIT * np.log(fit / broader_fit) + CROWD * crowd)


def centres(side, other, cameras):
    """Each row's centre, and the share of its camera's mean that is an offset."""
    own, theirs = side.mean(side.x), other.mean(other.x)
    explained = np.clip((other.variance - side.variance) / ((own - theirs) ** 2).sum(), 0, 1)
    crowd = np.log(side.breadth / other.breadth) - explained
    c = theirs + share(side, theirs, other, crowd) * (own - theirs)
    result, shares = np.tile(c, (len(side.x), 1)), np.ones(len(side.x))
    for camera in () if cameras is None else set(cameras):
        group = Side(side.x[cameras == camera], side.u[cameras == camera])
        offset = group.mean(group.x) - own
        shares[cameras == camera] = rho = share(group, own, other, -1)
        beyond_chance = max(0, 1 - side.variance / group.u.sum() / (offset**2).sum())
        result[cameras == camera] += rho * beyond_chance * offset
    return result, shares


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
    lesson=False,
):
    whole, q = unit(np.concatenate([query, gallery])), len(query)
    alone = q >= max(1024, 4 * len(gallery)) and not lesson
    directions, radius = frame(*[whole[:q], whole[q:]][: 1 if alone else 2])
    x, items = whole @ directions, np.arange(len(whole))
    asked, held = side_of(x[:q], radius), side_of(x[q:], radius)
    pool, is_query = Side(x, np.r_[asked.u, held.u]), items < q
    found = centres(asked, held, query_cameras), centres(held, asked, gallery_cameras)
    c, shares = map(np.concatenate, zip(*found, strict=True)) if centre else (0, np.ones(len(x)))
    z = p = first = unit(x - c)
    own = pool.u * listed(unit(x), (is_query[:, None] == is_query) & (items[:, None] != items))
    across, copies = pool.u * listed(p, is_query[:, None] != is_query), likeness(x, radius)
    own_bias, across_bias, roots = 0, -copies, []
    if query_cameras is not None:
        cameras = np.r_[query_cameras, gallery_cameras]
        own_bias = -shares[:, None] * discount(cameras, own)
        across_bias = across_bias - shares[:, None] * discount(cameras, across)

    for index in range(4):
        odds, s_own, s_across = (
            FIRST_ODDS * BOLDER**index,
            z @ z.T + own_bias,
            z @ z.T + across_bias,
        )
        best = masked(s_across, across).max(axis=1)
        if index == 0:
            match, chance = masked(s_across - best / 2, across).argmax(axis=1), pool.u.sum() ** -0.5
            a = chance + pool.mean(match == match[masked(s_own, own).argmax(axis=1)])
            trust = TRUST * a**2 / (a**2 + chance + pool.mean(match[match] == items))
            collisions = sum(asked.mean(match[:q] == g) ** 2 for g in items[q:])
            n = 1 / (collisions + centre * (asked.mean(p[:q]) ** 2).sum())
            n = min(n, asked.u.sum())
            evidence, coverage = n / (n + ENOUGH_PEOPLE), min(1, 2 * n / held.u.sum())
        w = weights(s_across, across, (mean_over(s_across, across) + best) / 2, odds, SHARPNESS)
        if homogeneous:
            theta = best + index / 3 * (mean_over(s_own, own) - best)
            v = weights(s_own, own, theta, odds * trust, SHARPNESS)
            z = (z + v @ z) / (1 + v.sum(axis=1, keepdims=True))
            w = w / (1 + v.sum(axis=1))
        if heterogeneous:
            z = z + STEP * odds * (w @ z) / (1 + w.sum(axis=1, keepdims=True))
        if whiten and index < 3:
            strength = WHITENING * evidence * coverage * held.structure
            roots.append(inverse_root(strength * nuisance(p, pool.u, w)))
            z, p = z @ roots[-1], p @ roots[-1]
        z = unit(z)

    if lesson:
        root = roots[0] @ roots[1]
        p = unit(first @ root)
        closeness = HUB_SOFTNESS * logsumexp(p[q:] @ p[:q].T / HUB_SOFTNESS, b=asked.u, axis=1)
        values, vectors = np.linalg.eigh(np.linalg.inv(root @ root.T) - np.eye(len(root)))
        axes = directions @ vectors[:, -(count := min(64, int(n / 2))) :]
        offset = directions @ (c[0] - held.mean(held.x))
        hubness = min(0.6, 5 * coverage**2 * evidence) * closeness
        return offset, axes * values[-count:] @ axes.T, 0, min(1, trust), hubness

    lam = 1 / (1 + trust * evidence) if lam is None else lam
    score, h = (1 - lam) * z @ z.T + lam * unit(p) @ unit(p).T, np.zeros(len(x))
    for _ in range(4):
        scores = (score - h) / HUB_SOFTNESS
        h = hubs * centre * lam * coverage * HUB_SOFTNESS * logsumexp(scores, b=across, axis=1)
    cosines = whole @ whole.T
    rest = cosines - x @ x.T + anchor * (FEW_PEOPLE / n) ** 2 * (cosines - 1)
    return 1 - (score - h + rest / pool.mean(((x - c) ** 2).sum(axis=1)))[:q, q:]


def prepared(
    query,
    gallery,
    sample_queries=None,
    gallery_cameras=None,
    centre=True,
    whiten=True,
    homogeneous=True,
    companions=True,
    anchor=True,
):
    query, gallery = unit(query), unit(gallery)
    directions, radius = frame(gallery)
    side, others = side_of(gallery @ directions, radius), ~np.eye(len(gallery), dtype=bool)
    counts = side.u * listed(unit(side.x), others)
    bias = 0 if gallery_cameras is None else -discount(gallery_cameras, counts)
    if sample_queries is None:
        p, evidence = unit(side.centred), side.u.sum() / (side.u.sum() + ENOUGH_PEOPLE)
        s = p @ p.T + bias
        theta = (mean_over(s, counts) + masked(s, counts).max(axis=1)) / 2
        scatter = 60 * nuisance(p, side.u, weights(s, counts, theta, FIRST_ODDS, SHARPNESS))
        scatter += 20 * side.mean(p[:, None] * p[:, :, None])
        scatter *= evidence * side.structure
        offset, weight, trust, hubs = 0, 0.7 / evidence**2, 1, np.zeros(1)
    else:
        offset, scatter, weight, trust, hubs = hhcr(sample_queries, gallery, lesson=True)
        scatter = directions.T @ scatter @ directions
    x, root = side.centred if centre else side.x, inverse_root(whiten * scatter)
    z = unit(x @ root)
    for index in range(2):
        s = z @ z.T + bias
        level = mean_over(s, counts)
        if index == 0:
            leads = (masked(s, counts).max(axis=1) - level) / (1.001 - level)
            clarity = side.breadth * side.mean(leads)
        w = weights(s, counts, (level + 1) / 2, trust * (clarity / 20) ** 2, 13)
        if homogeneous:
            z = unit(z + w @ z)

    moved = query - centre * (side.mean(gallery) + offset)
    score = moved @ directions @ root @ z.T / np.sqrt(side.mean(((x @ root) ** 2).sum(axis=1)))
    rest = moved @ gallery.T - moved @ directions @ side.x.T
    rest += anchor * weight * (query @ gallery.T - 1)
    score += rest / side.mean((x**2).sum(axis=1)) - (hubs - hubs.mean())
    for row in score:
        best = row.argmax()
        row += companions * 0.3 * np.where(others[best], w[best], w[best].max())
    return 1 - score
