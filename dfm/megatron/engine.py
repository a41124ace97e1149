"""Train through Megatron-Bridge's `pretrain()`. Bridge makes the groups and runs the loop; this joins it to the job."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.bridge.training.initialize import destroy_global_state
from megatron.bridge.training.pretrain import pretrain
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from dfm.megatron import checkpoint, transformer_engine
from dfm.megatron.bridge_config import bridge_config
from dfm.megatron.compat import quiet
from dfm.megatron.optimizer import ShardedAdamW
from dfm.megatron.stage import Stage
from dfm.training.job import Job
from dfm.training.optimization import ema_decay


def run(job: Job) -> None:
    destroy_global_state()  # of an earlier run in this process that failed
    training = Training(job)
    config = bridge_config(job, training.build_model, training.build_optimizer, training.microbatches)
    with quiet.no_advice(), transformer_engine.readied(config.model):
        pretrain(config, training.forward_step, callbacks=[training])


class Training(Callback):
    """Bridge calls these methods in the order in which they stand."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def build_model(
        self, config: TransformerConfig, ddp: DistributedDataParallelConfig, groups: ProcessGroupCollection
    ) -> MegatronModule:
        self.stage = Stage(self.job, config, groups)
        self.wrapped = self.stage.distributed(ddp)
        if ddp.use_megatron_fsdp:
            self.job.callback(self.wrapped.release)
        self.data_rank = groups.dp.rank(), groups.dp.size()
        return self.wrapped

    def build_optimizer(self, config: OptimizerConfig) -> ShardedAdamW:
        job = self.job
        has_ema = job.config.ema.decay is not None
        self.optimizer = ShardedAdamW(config, self.stage, self.wrapped, has_ema, job.config.optimizer)
        if job.resume:
            checkpoint.load(self.optimizer, job.resume, frozen=job.initial_weights)
        else:
            self.optimizer.load_weights(job.initial_weights, frozen=job.initial_weights)
        return self.optimizer

    def on_data_init_start(self, context: CallbackContext) -> None:
        progress, taken = context.state.train_state, self.job.first_step - 1
        progress.step, progress.consumed_train_samples = taken, taken * context.state.cfg.train.global_batch_size
        context.scheduler.step(increment=progress.consumed_train_samples)
        # Given a token count, Megatron would make one more pass over the gradients to divide them by it.
        self.stage.config.finalize_model_grads_func = lambda model, _, **kw: finalize_model_grads(model, None, **kw)

    def microbatches(self) -> Iterator[Any]:
        for step in self.job.steps(*self.data_rank):
            self.step = step
            yield from step.microbatches

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.lr = self.optimizer.param_groups[0]["lr"]
        if self.optimizer.ema:
            self.optimizer.ema_decay = ema_decay(self.job.config, context.state.train_state.step + 1)

    def forward_step(self, microbatches: Iterator[Any], model: MegatronModule) -> tuple[Tensor, Callable[..., Any]]:
        microbatch = next(microbatches)
        # Beside the loss go a token count and metrics, both of which the job keeps for itself.
        return model(microbatch.inputs), lambda output: (microbatch.loss(output, self.stage.model.parallel), 0, {})

    def on_train_step_end(self, context: CallbackContext) -> None:
        job, number = self.job, self.step.number
        todo = job.finish_step(self.step, context.grad_norm, self.lr)
        if todo.save:
            with job.saving(number, checkpoint.WEIGHTS, checkpoint.EMA) as folder:
                checkpoint.save(self.optimizer, folder)
        if todo.evaluate:
            self.optimizer.gather_weights()
            job.evaluate(number, partial(self.stage.predict, self.wrapped), self.stage.model.parallel, *self.data_rank)
        if todo.stop:
            context.state.cfg.train.train_iters = number
