"""Megatron's distributed optimizer around a fused AdamW, in a step that never makes the host wait for the GPU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MegatronModule
from torch import Tensor

from dfm import ranks
from dfm.config import schema
from dfm.megatron.compat.cpu import passing_for_cuda
from dfm.megatron.shards import Shard
from dfm.megatron.stage import Stage
from dfm.models.build import Weights
from dfm.training.muon import Muon, Place, Tensors, takes_muon
from dfm.training.optimization import clip_divisor, decays

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedAdamW(ChainedOptimizer):
    """Megatron shards the master weights, hands them their gradients and gathers the result. The update between is
    ours: without Transformer Engine, Megatron's is unfused, waits once a parameter, and lets a NaN through."""

    def __init__(
        self,
        config: OptimizerConfig,
        stage: Stage,
        wrapped: MegatronModule,
        ema: bool,
        settings: schema.OptimizerConfig,
    ) -> None:
        self.stage, self.wrapped, self.fully_sharded = stage, wrapped, wrapped.ddp_config.use_megatron_fsdp
        with passing_for_cuda(wrapped.parameters()):
            made = get_megatron_optimizer(config, [wrapped], use_gloo_process_groups=False)
        (self.distributed,) = getattr(made, "chained_optimizers", [made])
        super().__init__([self.distributed])

        self.shards, self.frozen = list(self._shards(trained=True)), list(self._shards(trained=False))
        self.masters = [shard.values for shard in self.shards]
        self.ema = [torch.empty_like(master) for master in self.masters] if ema else None
        self.ema_decay = 0.0
        self.matrices = {shard.name: shard for shard in self.shards if takes_muon(settings, stage.model, shard.name)}
        places = {
            name: Place(shard.full_shape, tuple(box for box, _ in shard.pieces(shard.values)))
            for name, shard in self.matrices.items()
        }
        self.muon = Muon(settings, places) if settings.optimizer == "muon" else None
        self.distributed.optimizer = self.adamw = self._fused_adamw(config)

    def _shards(self, trained: bool) -> Iterator[Shard]:
        model, is_first_replica = self.stage.model, self.distributed.distributed_optimizer_instance_id == 0
        for name, parameter in model.named_parameters():
            if parameter.requires_grad == trained:
                start, values = self._own_run(parameter)
                is_original = is_first_replica and (model.split_axis(name) is not None or model.parallel.tp_rank == 0)
                if len(values):
                    yield Shard(name, model.full_shapes[name], model.region(name), start, values, is_original)

    def _own_run(self, parameter: Any) -> tuple[int, Tensor]:
        if self.fully_sharded:
            values = parameter.detach().to_local().view(-1)
            if parameter.requires_grad:
                values.grad = self._fsdp_gradient(parameter.orig_param)
            return parameter.megatron_fsdp_slice.start, values
        if not parameter.requires_grad:
            return 0, parameter.detach().view(-1)
        if parameter not in self.distributed.model_param_group_index_map:
            return 0, torch.empty(0)
        group, place = self.distributed.model_param_group_index_map[parameter]
        start = self.distributed._get_model_param_range_map(parameter)["param"].start
        return start, self.distributed.param_groups[group]["params"][place]

    def _fsdp_gradient(self, parameter: Tensor) -> Tensor:
        buffers = self.wrapped.param_and_grad_buffer
        gradients = buffers.parameter_groups[buffers.param_to_param_group[parameter]].main_grad_buffer
        return gradients.get_item(gradients.param_idx[parameter], only_shard=True)

    def _fused_adamw(self, config: OptimizerConfig) -> Any:
        shards = [shard for shard in self.shards if shard.name not in self.matrices]
        groups = [  # Bridge's schedule sets each group's learning rate and weight decay
            {"params": [s.values for s in shards if decays(s.name, s.full_shape) == decayed], "wd_mult": decayed}
            for decayed in (True, False)
        ]
        adamw = torch.optim.AdamW(groups, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps, fused=True)
        for master in self.masters:
            adamw.state[master] = {"step": master.new_zeros(())} | {key: torch.zeros_like(master) for key in MOMENTS}
        for shard in self.matrices.values():  # Muon has only a first moment
            adamw.state[shard.values]["exp_avg_sq"] = shard.values.new_empty(0)
        return adamw

    def state_of(self, key: str) -> list[Tensor]:
        return [self.adamw.state[master][key] for master in self.masters]

    def fill(self, tensors: list[Tensor], source: Weights) -> None:
        for shard, tensor in zip(self.shards, tensors, strict=True):
            shard.fill(tensor, source)

    def load_weights(self, trained: Weights, frozen: Weights) -> None:
        """Each rank reads only the master weights that it updates. The compute copies are rounded from those."""
        self.fill(self.masters, trained)
        for shard in self.frozen:
            shard.fill(shard.values, frozen)
        for average, master in zip(self.ema or (), self.masters, strict=False):
            average.copy_(master)
        self.distributed.quantize_and_sync_model_params_from_main_params()

    def gather_weights(self) -> None:
        """Bridge leaves the overlapped gather to the next step's forward pass, and has it off during the first."""
        if not self.fully_sharded:
            self.wrapped.start_param_sync(force_sync=True)

    @torch.no_grad()
    def step(self) -> tuple[bool, Tensor, None]:
        self.prepare_grads()
        norm = self._gradient_norm()
        finite = norm.isfinite()
        # The fused kernel itself divides by `grad_scale`, and does nothing at all where `found_inf` is set.
        self.adamw.found_inf = (~finite).float()
        self.adamw.grad_scale = clip_divisor(norm, self.config.clip_grad)
        if self.muon:
            self._step_matrices(self.muon, norm)
        self.step_with_ready_grads()
        if self.ema:
            torch._foreach_lerp_(self.ema, self.masters, [finite * (1 - self.ema_decay)] * len(self.ema))
        return True, norm, None  # the schedule moves on after a skipped step too

    def _step_matrices(self, muon: Muon, norm: Tensor) -> None:
        shards = {}
        for name, shard in self.matrices.items():
            state = self.adamw.state[shard.values]
            state["step"] += norm.isfinite()  # a checkpoint takes Adam's count from any shard
            assert shard.values.grad is not None
            shards[name] = Tensors(shard.values, shard.values.grad, state["exp_avg"])
        muon.step(shards, norm, self.adamw.param_groups[0]["lr"])

    def _gradient_norm(self) -> Tensor:
        gradients: list[Any] = [shard.values.grad for shard in self.shards if shard.is_original]
        square = torch.nn.utils.get_total_norm(gradients, foreach=True).to(ranks.device()).square()
        dist.all_reduce(square)
        return square.sqrt()
