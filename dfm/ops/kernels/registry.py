"""Make a kernel's launcher an operator, `torch.ops.dfm.NAME`, which `torch.compile` and fake tensors can trace.

`torch.library.custom_op` does the same with several layers of Python in each call, which a small pack would wait for.
"""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("dfm", "FRAGMENT")


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`fake` makes empty outputs from the inputs. The tag has a compiler keep those contiguous, as eager callers do."""

    def register(launch: Callable[..., Any]) -> Any:
        name, schema = launch.__name__, torch.library.infer_schema(launch, mutates_args=())
        _LIBRARY.define(name + schema, tags=(torch.Tag.needs_contiguous_strides,))
        _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"dfm::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.dfm, name).default

    return register
