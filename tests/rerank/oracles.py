"""Each re-ranker's definition, in float64 with dense matrices and plain loops."""

from fractions import Fraction
from math import ceil

import numpy as np


def unit(rows):
    rows = np.asarray(rows, np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def nearest(s, i, k, candidates=None):
    """The item itself if it is a candidate, then by falling similarity and rising index."""
    candidates = range(len(s)) if candidates is None else candidates
    return sorted(candidates, key=lambda j: (j != i, -s[i, j], j))[:k]


def pool(query, gallery):
    x = unit(np.concatenate([query, gallery]))
    return x, np.round(x @ x.T, 12), len(query)


def graph(s, ks, weights):
    result = np.zeros_like(s)
    for i, k in enumerate(np.broadcast_to(ks, len(s))):
        for j in nearest(s, i, k):
            result[i, j] = np.broadcast_to(weights, s.shape)[i, j]
    return result


def published(
    query,
    gallery,
    k1,
    k2,
    k3,
    k4,
    k5,
    k6,
    lam=0.3,
    heterogeneous=True,
    homogeneous=True,
    symmetric=True,
):
    x, s, q = pool(query, gallery)
    is_query, positive = np.arange(len(x)) < q, s.clip(0)
    a = graph(s, np.where(is_query, k1, k4), 1)
    h = unit(graph(s, np.where(is_query, k2, k5), positive) @ (a + a.T if symmetric else a))
    sides = []
    for rows, width, expansion in ((slice(q), k2, k3), (slice(q, None), k5, k6)):
        own = s[rows, rows]
        phi = graph(own, expansion, own.clip(0)) @ graph(own, width, 1)
        phi = phi if homogeneous else np.eye(len(own))
        sides.append((unit(phi @ h[rows]), unit(phi @ x[rows])))
    (hq, xq), (hg, xg) = sides
    lam = lam if heterogeneous else 1
    return 1 - (1 - lam) * hq @ hg.T - lam * xq @ xg.T


def published_ks(query, gallery, k2=None, k5=None):
    _, s, q = pool(query, gallery)
    lists = [nearest(s, i, len(s)) for i in range(len(s))]

    def mutual_share(k):
        edges = {(i, j) for i, near in enumerate(lists) for j in near[1:k]}
        return Fraction(sum((j, i) in edges for i, j in edges), len(edges))

    m = max(range(4, min(64, len(s)) + 1), key=mutual_share, default=4)
    g, larger = len(gallery), max(q, len(gallery))
    k2, k5 = (k or ceil(Fraction("0.6") * m * n / larger) for k, n in ((k2, q), (k5, g)))
    k3, k6 = (ceil(Fraction("0.4") * k) for k in (k2, k5))
    k1 = ceil(Fraction(m * (q + g), larger))
    return {"k1": k1, "k2": k2, "k3": k3, "k4": k1, "k5": k5, "k6": k6}


def hhcr_published(query, gallery, **options):
    ks = published_ks(query, gallery, options.get("k2"), options.get("k5"))
    return published(query, gallery, **ks | options)


def k_reciprocal(query, gallery, k1=20, k2=6, lam=0.3, query_only=False):
    _, s, q = pool(query, gallery)
    d = (2 - 2 * s) / (2 - 2 * s).max(axis=1, keepdims=True)
    lists = [nearest(s, i, len(s), range(q) if query_only else None) for i in range(len(s))]

    def reciprocal(i, k):
        return {j for j in lists[i][: k + 1] if i in lists[j][: k + 1]}

    v = np.zeros_like(s)
    for i in range(len(s)):
        own = reciprocal(i, k1)
        members = set(own)
        for c in own:
            offer = reciprocal(c, round(k1 / 2))
            if 3 * len(offer & own) > 2 * len(offer):
                members |= offer
        for j in members:
            v[i, j] = np.exp(-d[i, j]) / np.exp(-d[i, list(members)]).sum()
    if k2 > 1:
        v = np.array([v[near[:k2]].mean(axis=0) for near in lists])
    return jaccard(v, d, q, lam)


def jaccard(v, d, q, lam):
    m = np.array([[np.minimum(row, other).sum() for other in v[q:]] for row in v[:q]])
    return (1 - lam) * (1 - m / (2 - m)) + lam * d[:q, q:]


def ca_jaccard(
    query,
    gallery,
    query_cameras,
    gallery_cameras,
    k1_intra=5,
    k1_inter=20,
    k2_intra=3,
    k2_inter=3,
    lam=0.3,
):
    _, s, q = pool(query, gallery)
    cameras = np.concatenate([query_cameras, gallery_cameras])
    d = (2 - 2 * s) ** 2 / ((2 - 2 * s) ** 2).max(axis=1, keepdims=True)
    items = range(len(s))
    intra = [sorted(nearest(s, i, len(s)), key=lambda j: cameras[j] != cameras[i]) for i in items]
    inter = [sorted(nearest(s, i, len(s)), key=lambda j: cameras[j] == cameras[i]) for i in items]
    v = np.zeros_like(s)
    for i in items:
        for lists, k in ((intra, k1_intra), (inter, k1_inter)):
            for j in lists[i][: k + 1]:
                if i in lists[j][: k + 1]:
                    v[i, j] = np.exp(-d[i, j])
    v /= v.sum(axis=1, keepdims=True)
    v = np.array([v[intra[i][:k2_intra] + inter[i][:k2_inter]].mean(axis=0) for i in items])
    return jaccard(v, d, q, lam)


def gcr(query, gallery, query_cameras, gallery_cameras, k1=15, k2=3, beta=0.2, alpha=0.3, rounds=3):
    x, s, q = pool(query, gallery)
    cameras = np.concatenate([query_cameras, gallery_cameras])
    for _ in range(rounds):
        w, c = graph(s, k1, np.exp(s / beta)), np.zeros_like(s)
        for i in range(len(s)):
            for j in nearest(s, i, k2, [i, *np.flatnonzero(cameras != cameras[i])]):
                c[i, j] = np.exp(s[i, j] / beta)
        w, c = (a / np.sqrt(np.outer(a.sum(axis=1), a.sum(axis=0))) for a in (w, c))
        x = unit((1 - alpha) * w @ x + alpha * c @ x)
        s = np.round(x @ x.T, 12)
    return 1 - s[:q, q:]


def gnn(query, gallery, k1=26, k2=7, lam=0.3):
    _, s, q = pool(query, gallery)
    a = graph(s, k1, 1)
    for _ in range(2 if k2 > 1 else 0):
        a = unit(graph(s, k2, s**2) @ (a + a.T))
    return 1 - (1 - lam) * a[:q] @ a[q:].T - lam * s[:q, q:]


def camera_gnn(query, gallery, query_cameras, gallery_cameras, k1=28, k2=7, same_camera_weight=0.5):
    _, s, q = pool(query, gallery)
    cameras = np.concatenate([query_cameras, gallery_cameras])
    a = graph(
        s, k1, np.where(cameras[:, None] == cameras, same_camera_weight, 1 / same_camera_weight)
    )
    for _ in range(3):
        a = a + a.T
        a = graph(s, k2, s**2) @ (a / a.sum(axis=1, keepdims=True))
    return -a[:q] @ a[q:].T


def ecn(query, gallery, k=25, t=3, u=8):
    _, s, q = pool(query, gallery)
    lists = [nearest(s, i, len(s)) for i in range(len(s))]
    w = np.array([[max(0, k - near.index(j)) for j in range(len(s))] for near in lists])
    r = -w @ w.T
    hops = [near[1 : t + 1] for near in lists]
    sets = [first + [j for n in first for j in lists[n][1 : u + 1]] for first in hops]
    result = np.zeros((q, len(s) - q))
    for i in range(q):
        for g in range(q, len(s)):
            c = (r[sets[i], g].sum() + r[sets[g], i].sum()) / (2 * len(sets[i]))
            result[i, g - q] = c or 1 - s[i, g]
    return result


def aim(query, gallery, k1=8, k2=2):
    _, s, q = pool(query, gallery)
    kept = np.array([np.where(row < sorted(row)[::-1][:k1][-1], 0, row) for row in s[:, q:]])
    b = [kept[q:][nearest(s[q:, q:], g, min(k1, k2))].mean(axis=0) for g in range(len(gallery))]
    return -unit(kept[:q]) @ unit(b).T - s[:q, q:]


def alpha_qe(query, gallery, k=5, alpha=3):
    _, s, q = pool(query, gallery)
    y = unit(graph(s, k, s**alpha) @ np.concatenate([query, gallery]))
    return 1 - y[:q] @ y[q:].T
