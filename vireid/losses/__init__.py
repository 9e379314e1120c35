"""Losses on a batch's ``(B, D)`` pooled ``features`` and its ``(B,)`` integer ``labels``.

Each works in at least float32 whatever the autocast, checks shapes and never values, and returns a
scalar with finite gradients for any batch layout. Labels in float32 or a narrower floating type are
refused, since those types round large identities together.
"""

from vireid.losses.clusters import centre_separation_loss, contrastive_loss
from vireid.losses.sfp import sfp_feature_loss, sfp_gated_loss, sfp_prototype_loss
from vireid.losses.triplet import (
    HeteroCentreTripletLoss,
    TripletLoss,
    hetero_centre_triplet_loss,
    triplet_loss,
)
from vireid.losses.wrt import WRTLoss, wrt_loss

__all__ = [
    "HeteroCentreTripletLoss",
    "TripletLoss",
    "WRTLoss",
    "centre_separation_loss",
    "contrastive_loss",
    "hetero_centre_triplet_loss",
    "sfp_feature_loss",
    "sfp_gated_loss",
    "sfp_prototype_loss",
    "triplet_loss",
    "wrt_loss",
]
