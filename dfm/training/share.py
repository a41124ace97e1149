"""One rank's share of a run, in the quantities that its memory and its traffic follow from. Nothing imports torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dfm.config.encoders import CLIP_TOKENS, MAX_TEXT_TOKENS
from dfm.config.schema import Config
from dfm.models.architecture import Architecture


class Lengths(NamedTuple):
    """Of a dataset's samples, in tokens."""

    median: int
    mean: float
    variance: float


@dataclass(frozen=True)
class Share:
    """Under pipelining it is the first stage's, which holds the most."""

    config: Config
    architecture: Architecture
    ranks: int
    pack_tokens: int
    lengths: Lengths
    fused: bool

    @classmethod
    def of(
        cls, config: Config, architecture: Architecture, ranks: int, lengths: NDArray[np.int64], fused: bool
    ) -> Self:
        """`lengths` has the tokens of each of the dataset's samples."""
        pack_tokens = config.dataset.task_encoder_seq_length or int(lengths.max())
        spread = Lengths(int(np.median(lengths)), float(lengths.mean()), float(lengths.var()))
        return cls(config, architecture, ranks, pack_tokens, spread, fused)

    @property
    def tp(self) -> int:
        return self.config.model.tensor_model_parallel_size

    @property
    def cp(self) -> int:
        return self.config.model.context_parallel_size

    @property
    def pp(self) -> int:
        return self.config.model.pipeline_model_parallel_size

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.cp * self.pp)

    @property
    def microbatches(self) -> int:
        return (self.config.train.global_batch_size or self.dp) // self.dp

    @property
    def depth(self) -> int:
        return math.ceil(self.architecture.num_layers / self.pp)

    @property
    def replicas(self) -> int:
        """Copies of the optimizer's state."""
        return self.config.fsdp.replicas * self.config.ddp.passed_through.get("num_distributed_optimizer_instances", 1)

    @property
    def shards(self) -> int:
        """Ranks that hold one of those copies between them."""
        return self.dp * self.cp // self.replicas

    @cached_property
    def sharded(self) -> set[str]:
        """Which of `grads` and `params` are sharded, as the optimizer's state always is."""
        config = self.config
        if config.engine == "automodel":
            return {"grads", "params"} if self.shards > 1 or config.fsdp.cpu_offload else set()
        strategy = config.ddp.passed_through.get("data_parallel_sharding_strategy", "optim_grads_params")
        return set(strategy.split("_")[1:]) if config.ddp.use_megatron_fsdp else set()

    # Parameters, after tensor parallelism and before sharding.

    @cached_property
    def block(self) -> float:
        return self.architecture.block_parameters / self.tp + self.adapters

    @cached_property
    def adapters(self) -> float:
        """In a block. Each has one factor that is split, and one of the model's width that is not."""
        width, ffn = self.architecture.hidden_size, self.architecture.ffn_hidden_size
        in_attention = 10 if self.architecture.image_width else 8
        return (self.config.lora.rank or 0) * ((in_attention + 2) * width + (in_attention * width + 2 * ffn) / self.tp)

    @cached_property
    def held(self) -> float:
        return self.depth * self.block + self.architecture.outer_parameters

    @property
    def trained(self) -> float:
        return self.depth * self.adapters or self.held

    # Bytes.

    @property
    def element(self) -> int:
        return 2 if self.config.precision == "bf16" else 4

    @cached_property
    def gathered(self) -> float:
        """An activation of the model's width, as the column linears read it."""
        return self.element * self.architecture.hidden_size * math.ceil(self.pack_tokens / self.cp)

    @property
    def split(self) -> float:
        """The same, as this rank's own heads hold it."""
        return self.gathered / self.tp

    @property
    def stream(self) -> float:
        """The same, as the residual stream holds it."""
        return self.split if self.config.model.sequence_parallel else self.gathered

    @property
    def exchanged(self) -> float:
        """The same, traded between context-parallel ranks, which get equally many heads."""
        heads = self.architecture.num_attention_heads // self.tp
        return self.split * math.ceil(heads / self.cp) * self.cp / heads

    @property
    def hidden(self) -> float:
        """The MLP's hidden layer."""
        return self.split * self.architecture.ffn_hidden_size / self.architecture.hidden_size

    @cached_property
    def context(self) -> float:
        """A pack's captions and images at the model's width. Real captions count as long as they can be."""
        dataset, architecture = self.config.dataset, self.architecture
        rows = MAX_TEXT_TOKENS if dataset.path else dataset.mock_text_tokens
        rows += CLIP_TOKENS * bool(architecture.image_width)
        return self.element * architecture.hidden_size * rows * max(1, self.pack_tokens // self.lengths.median)
