"""A real engine's training step at any size, on one CPU: large tensors are allocated, but never computed or touched."""

import math
import mmap
import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from dfm import ranks
from dfm.config.load import load_config
from dfm.ops import pointwise
from dfm.ops.attention import backends
from dfm.ops.fusion import Ops, kernel_ops
from dfm.reports.plan import plan
from dfm.training.job import Job
from dfm.training.setup import set_up
from tests.support.ranks import run_ranks

_LARGE = 1 << 14  # elements
_UNRESERVED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _hollow(meta):
    """The system hands out pages only when they are touched, though it refuses a plain request beyond its memory."""
    if (size := meta.untyped_storage().nbytes()) > 2 << 30:
        pages = torch.frombuffer(mmap.mmap(-1, size, _UNRESERVED), dtype=meta.dtype)
        return pages.as_strided(meta.shape, meta.stride())
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
    return tensor if tensor.numel() > _LARGE else tensor.zero_()


class Ledger(TorchDispatchMode):
    """Skips the work of large ops, and counts live bytes as an allocator without fragmentation would."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak, self.sent = {}, 0, 0, 0

    def __enter__(self):
        def resize(storage, size, original=torch.UntypedStorage.resize_):  # FSDP frees and refills weights in place
            original(storage, size)
            self._note(storage)
            return storage

        self.patches = ExitStack()
        self.patches.enter_context(patch.object(torch.UntypedStorage, "resize_", resize))
        self.patches.enter_context(patch.object(backends, "_flash_lags_matmul", lambda: False))  # a GPU's is flash
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # its local tensors come back here
        result = self._run(operator, arguments, options or {})
        for tensor in _tensors(result):
            if tensor.is_cpu:
                self._note(tensor.untyped_storage())
        return result

    def _run(self, operator, arguments, options):
        schema, tensors = operator._schema, _tensors((arguments, options))
        named = dict(zip((argument.name for argument in schema.arguments), arguments, strict=False)) | options
        elements = max([math.prod(named.get("size") or ()), *(tensor.numel() for tensor in tensors)])
        on_cpu = named["device"].type == "cpu" if named.get("device") else all(tensor.is_cpu for tensor in tensors)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or "_unsafe_view" in schema.name
        if is_view or not on_cpu or (elements <= _LARGE and operator.namespace != "dfm"):
            return operator(*arguments, **options)
        if operator.namespace == "c10d":
            self._count_traffic(schema.name, named, max(sum(x.nbytes for x in _tensors(it)) for it in arguments))
            return (arguments[0], FakeWork().boxed()) if len(schema.returns) == 2 else FakeWork().boxed()
        if schema.is_mutable:
            written = [named[it.name] for it in schema.arguments if it.alias_info and it.alias_info.is_write]
            return written[0] if schema.returns else None
        arguments, options = tree_map_only(torch.Tensor, _meta, (arguments, options))
        result = operator(*arguments, **options | ({"device": torch.device("meta")} if "device" in options else {}))
        return tree_map_only(torch.Tensor, _hollow, result)

    def _count_traffic(self, name, named, size):
        """A ring sends all but a rank's own share, and an all-reduce goes round twice."""
        others = 1 - 1 / dist.ProcessGroup.unbox(named["process_group"]).size()
        self.sent += size * {"c10d::send": 1, "c10d::recv_": 0}.get(name, (1 + ("allreduce" in name)) * others)

    def _note(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.live += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self.sizes.pop(key)


def gpu_ops():
    """The kernels that a GPU runs. The one compiled op keeps only its input, as a checkpoint does."""
    return replace(kernel_ops(), mean_square=partial(checkpoint, pointwise.mean_square, use_reentrant=False))


class _NoWeights:
    def read(self, name, region=()):
        return torch.zeros(()).expand([part.stop - part.start for part in region])


class _TracedJob(Job):
    initial_weights = _NoWeights()

    def build_model(self, *arguments, **options):
        with patch("dfm.ops.fusion._keep_freed_memory"):  # hollow tensors must stay untouched pages
            model = super().build_model(*arguments, **options)
        model.ops = Ops() if self.config.model.compile is False else gpu_ops()
        return model

    def steps(self, data_rank, data_ranks):
        for step in super().steps(data_rank, data_ranks):
            self.ledger.sent = 0
            yield step


@dataclass
class Trace:
    peak: int
    sent: float  # bytes, in the last step


def trace(config, recomputation, gpus=None):
    """Call in a process of its own. With `gpus`, it plays the first of that many ranks in a fake process group."""
    if gpus:
        os.environ["WORLD_SIZE"] = str(gpus)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    with ranks.process_group(), patch.object(dist.ProcessGroup, "set_timeout"):  # which a fake group refuses
        job, engine = _TracedJob(set_up(config, ranks.world_size())), import_module(f"dfm.{config.engine}.engine")
        job.recomputation, job.ledger = recomputation, Ledger()
        with job, job.ledger:
            engine.run(job)
    return Trace(job.ledger.peak, job.ledger.sent)


def traced_and_planned(file, overrides, gpus, gpu="h100", real_ranks=False):
    """One step of a config, with the recomputation that its plan chose, and that plan's layout."""
    config = load_config(file, [*overrides, "dataset.mock=true", "train.train_iters=1", "checkpoint.save=null"])
    layout = plan(config, gpus, gpu).given
    if real_ranks:
        return run_ranks(gpus, trace, config, layout.recomputation)[0], layout
    return run_ranks(1, trace, config, layout.recomputation, gpus)[0], layout


def assert_as_planned(traced, layout):
    assert layout.memory.total == pytest.approx(traced.peak, rel=0.1)
    assert sum(layout.traffic) == pytest.approx(traced.sent, rel=0.1)


skip_on_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="traces the engines' CPU tensors")
