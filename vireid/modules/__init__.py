"""Network blocks that need only a channel count.

Blocks take maps, ``(B, C, H, W)``, or a transformer's tokens, ``(B, N, C)``. They check shapes and
never values, so they compile whole and never wait on the device.
"""

from vireid.modules.afe import AFE, AFEOutput
from vireid.modules.attention import CrossAttention
from vireid.modules.gem import GeM
from vireid.modules.isr import ISR
from vireid.modules.norms import BNNeck
from vireid.modules.sfp import SFP
from vireid.modules.stripe import Stripe

__all__ = ["AFE", "ISR", "SFP", "AFEOutput", "BNNeck", "CrossAttention", "GeM", "Stripe"]
