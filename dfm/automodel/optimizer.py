"""Clipping, AdamW or Muon, and the EMA over this rank's master weights, as Megatron's optimizer does them."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from dfm.automodel.parameters import Parameters
from dfm.config.schema import Config
from dfm.training.muon import Muon, Place, Tensors, takes_muon
from dfm.training.optimization import clip_divisor, decays, ema_decay


class Optimizer:
    def __init__(self, parameters: Parameters, config: Config) -> None:
        self.parameters, self.config = parameters, config
        masters, model, mesh = parameters.masters, parameters.model, parameters.mesh
        matrices = {name for name in masters if takes_muon(config.optimizer, model, name)}
        kinds = {"exp_avg": list(masters), "exp_avg_sq": [name for name in masters if name not in matrices]}
        kinds |= {"ema": list(masters)} if config.ema.decay is not None else {}
        self.state = {kind: {name: torch.zeros_like(masters[name]) for name in names} for kind, names in kinds.items()}
        self._held = [name for name, master in masters.items() if master.numel()]  # short tensors leave ranks empty
        self._places = {
            name: Place(model.full_shapes[name], (parameters.region(name, masters[name]),))
            for name in self._held
            if name in matrices
        }
        self._muon = Muon(config.optimizer, self._places) if matrices else None
        with_adam = [name for name in self._held if name not in matrices]
        # Adam's step count, which leaves out skipped steps. PyTorch wants one for each tensor.
        self.updates = torch.zeros(len(with_adam), device=mesh.storage_device)
        self._updates = dict(zip(with_adam, self.updates.unbind(), strict=True))

        self._unsplit = [name for name in self._held if model.split_axis(name) is None]
        decayed = {name for name in self._held if decays(name, model.full_shapes[name])}
        self._groups = [
            (config.optimizer.weight_decay, [name for name in with_adam if name in decayed]),
            (0.0, [name for name in with_adam if name not in decayed]),
        ]
        counts_unsplit = mesh.parallel.tp is None or mesh.parallel.tp.rank() == 0
        self._in_norm = [name for name in self._held if counts_unsplit or model.split_axis(name) is not None]

    def start_average(self) -> None:
        for name, average in self.state.get("ema", {}).items():
            average.copy_(self.parameters.masters[name])

    @torch.no_grad()
    def step(self, number: int, lr: float) -> Tensor:
        """Apply the gradients and return their norm before clipping. A norm that is not finite changes nothing."""
        gradients = self.parameters.take_gradients()
        self._sum_over_sequence_ranks(gradients)
        norm = self._norm(gradients)
        self._adamw(gradients, norm.to(self.parameters.mesh.storage_device), lr)
        if self._muon:
            masters, momenta = self.parameters.masters, self.state["exp_avg"]
            shards = {name: Tensors(masters[name], gradients[name], momenta[name]) for name in self._places}
            self._muon.step(shards, norm, lr)
        self.parameters.publish()
        if "ema" in self.state and norm.isfinite():
            share = 1 - ema_decay(self.config, number)
            torch._foreach_lerp_(list(self.state["ema"].values()), list(self.parameters.masters.values()), share)
        return norm

    def _sum_over_sequence_ranks(self, gradients: dict[str, Tensor]) -> None:
        """Under SP, each TP rank has seen only its own tokens pass through the parameters that are not split."""
        mesh = self.parameters.mesh
        if mesh.parallel.tp is None or not mesh.parallel.sequence_parallel or not self._unsplit:
            return
        flat = torch.cat([gradients[name].flatten() for name in self._unsplit]).to(mesh.device)
        dist.all_reduce(flat, group=mesh.parallel.tp)
        parts = flat.to(mesh.storage_device).split([gradients[name].numel() for name in self._unsplit])
        gradients.update({name: part.view_as(gradients[name]) for name, part in zip(self._unsplit, parts, strict=True)})

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        mesh = self.parameters.mesh
        squares = torch.nn.utils.get_total_norm([gradients[name] for name in self._in_norm]).square().to(mesh.device)
        for group in (mesh.shards, mesh.parallel.tp):
            if group is not None:
                dist.all_reduce(squares, group=group)
        return squares.sqrt()

    def _adamw(self, gradients: dict[str, Tensor], norm: Tensor, lr: float) -> None:
        """The fused kernel's inputs for loss scaling do the clipping and the skipping, so the host never waits."""
        settings = self.config.optimizer
        divisor = clip_divisor(norm, settings.clip_grad)
        skip = (~norm.isfinite()).float()
        for weight_decay, names in self._groups:
            adamw(
                params=[self.parameters.masters[name] for name in names],
                grads=[gradients[name] for name in names],
                exp_avgs=[self.state["exp_avg"][name] for name in names],
                exp_avg_sqs=[self.state["exp_avg_sq"][name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._updates[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=settings.adam_beta1,
                beta2=settings.adam_beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=settings.adam_eps,
                maximize=False,
            )
