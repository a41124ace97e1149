"""Triton kernels. Each has a plain definition in `dfm.ops`, which its tests compare it with."""
