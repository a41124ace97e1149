"""One pipeline stage of the model, as Megatron's schedules and data-parallel wrappers expect it."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from dfm import ranks
from dfm.megatron.compat.data_parallel import BlockwiseDataParallel, BlockwiseFsdp, LoneDataParallel
from dfm.megatron.linears import linear_maker
from dfm.models.layout import Inputs
from dfm.ops.parallel import Parallel
from dfm.training.job import Job


class Stage(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, job: Job, config: TransformerConfig, groups: ProcessGroupCollection) -> None:
        super().__init__(config)
        self.groups = groups
        parallel = Parallel(groups.tp, groups.cp, config.sequence_parallel)
        self.model = job.build_model(parallel, groups.pp.rank(), groups.pp.size(), linear_maker(config))
        self.model.to(config.params_dtype)
        self.pre_process, self.post_process = self.model.is_first_stage, self.model.is_last_stage
        self.received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.received,) = tensors

    def forward(self, inputs: Inputs) -> Tensor:
        carried, self.received = self.received, None
        output = self.model(inputs, None if carried is None else carried.flatten())
        return output if self.post_process else output.view(-1, 1, 1)  # stages exchange shapes of three numbers

    def distributed(self, ddp: DistributedDataParallelConfig) -> MegatronModule:
        """Allocate the parameters inside a data-parallel wrapper. They get their values with the optimizer."""
        options = {"module": self, "config": self.config, "ddp_config": ddp, "pg_collection": self.groups}
        if ddp.use_megatron_fsdp:
            wrapped = BlockwiseFsdp(device=ranks.device(), **options)
        else:
            self.to_empty(device=ranks.device())
            wrapped = (BlockwiseDataParallel if self.groups.dp_cp.size() > 1 else LoneDataParallel)(**options)
        for name, parameter in self.model.named_parameters():
            # Under sequence parallelism, Megatron sums the gradients so marked over the tensor-parallel ranks.
            vars(parameter)["sequence_parallel"] = self.model.split_axis(name) is None
        return wrapped

    @torch.no_grad()
    def predict(self, wrapped: MegatronModule, inputs: Inputs) -> Tensor:
        """Run all the stages, and give each of them the last one's prediction."""
        outputs: list[Any] = get_forward_backward_func()(
            forward_step_func=lambda _, model: (model(inputs), None),
            data_iterator=None,
            model=wrapped,
            num_microbatches=1,
            seq_length=None,
            micro_batch_size=1,
            forward_only=True,
        )
        if (stages := self.groups.pp.size()) == 1:
            return outputs[0]
        form: list[Any] = [outputs[0].shape, outputs[0].dtype] if outputs else [None, None]
        dist.broadcast_object_list(form, group=self.groups.pp, group_src=stages - 1)
        prediction = outputs[0] if outputs else torch.empty(form[0], dtype=form[1], device=ranks.device())
        dist.broadcast(prediction, group=self.groups.pp, group_src=stages - 1)
        return prediction
