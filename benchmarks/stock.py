"""The baseline: stock Diffusers, set up as well as we know how.

It has our precision (bf16 weights, fp32 masters under fused AdamW) and batches equal shapes. Where activations don't
fit it splits the batch, and only where one sample doesn't fit does it recompute, as few blocks as it must.
"""

import gc
import math
import time
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import Workload
from dfm import ranks

# Saved activations of a token in a block on a GPU, per unit of width. Where memory runs out, the figure is raised.
_BYTES = {"stock": 106 * 1024 / 1536, "compiled": 84 * 1024 / 1536}


def cast_to_bf16(model: Any) -> None:
    """As `from_pretrained` leaves a bf16 model: some modules, and the RoPE tables, stay in fp32."""
    for name, parameter in model.named_parameters():
        in_fp32 = any(part in model._keep_in_fp32_modules for part in name.split("."))
        parameter.data = parameter.data.bfloat16().to(torch.float32 if in_fp32 else torch.bfloat16)


def step_times(workload: Workload, steps: int, compiled: bool) -> list[float]:
    device = ranks.device()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # as in our runs
    with device:
        model = workload.architecture.stock_model()
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    cast_to_bf16(model)
    if compiled:
        model.compile_repeated_blocks(fullgraph=True)
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True)

    room = math.inf  # in tokens x blocks
    if device.type == "cuda":
        free = 0.95 * torch.cuda.mem_get_info()[1] - 16 * sum(master.numel() for master in masters)
        room = free / (_BYTES["compiled" if compiled else "stock"] * workload.architecture.hidden_size)
    times: list[float] = []
    while len(times) < steps:
        started = time.perf_counter()
        try:
            _step(model, masters, optimizer, workload, room)
            times.append(time.perf_counter() - started)
        except torch.OutOfMemoryError:
            room, times = 0.94 * room, []
            if room < max(workload.lengths):
                raise
        if not times:
            model.zero_grad()
            optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
    return times


def _step(model: Any, masters: list[torch.Tensor], optimizer: Any, workload: Workload, room: float) -> float:
    total = 0
    for (shape, tokens), count in Counter(zip(workload.shapes, workload.lengths, strict=True)).items():
        blocks = min(room / tokens - 1, count * workload.layers)  # one block's worth is for the backward pass
        _recompute_all_but(model, int(blocks))
        batches = math.ceil(count / max(1, blocks // workload.layers))
        for batch in torch.arange(count).chunk(batches):
            loss = _loss(model, len(batch), shape) * len(batch) * tokens / sum(workload.lengths)
            loss.backward()
            total += loss.detach()
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.grad, parameter.grad = parameter.grad.float(), None
    torch.nn.utils.clip_grad_norm_(masters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.copy_(master)
    return float(total)


def _recompute_all_but(model: Any, kept: int) -> None:
    recomputed = set(model.blocks[: max(0, len(model.blocks) - kept)])
    model.enable_gradient_checkpointing(
        lambda block, *inputs: (
            checkpoint(block, *inputs, use_reentrant=False) if block in recomputed else block(*inputs)
        )
    )


def _loss(model: Any, batch: int, shape: tuple[int, int, int]) -> torch.Tensor:
    with ranks.device():
        clean, noise = torch.randn(2, batch, model.config.in_channels, *shape)
        text, level = torch.randn(batch, 512, model.config.text_dim, dtype=torch.bfloat16), torch.rand(batch)
    noisy = torch.lerp(clean, noise, level.view(-1, 1, 1, 1, 1)).bfloat16()
    return F.mse_loss(model(noisy, 1000 * level, text).sample.float(), noise - clean)
