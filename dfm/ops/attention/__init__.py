"""Attention over packs, segment by segment: no mask, no padding, and the fastest kernel for each run of segments."""

from dfm.ops.attention.packed import attend, replaying_attention
from dfm.ops.attention.segments import Segments
from dfm.ops.attention.sparse import Sparse

__all__ = ["Segments", "Sparse", "attend", "replaying_attention"]
