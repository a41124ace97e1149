"""The one config schema of both engines. Names are Megatron-Bridge's wherever Bridge has one."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from dfm.config.encoders import MAX_TEXT_TOKENS

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Density = Annotated[float, Field(gt=0, le=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]  # no shell expands `key=~/runs`
Engine = Literal["megatron", "automodel"]
TrainingMode = Literal["pretrain", "finetune"]
ObjectiveName = Literal["flow", "edm"]
OptimizerName = Literal["adam", "muon"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class BridgeSection(Section):
    """A section whose other keys pass through to Megatron-Bridge, if `dfm.config.bridge_keys` lists them."""

    model_config = ConfigDict(extra="allow")

    @property
    def passed_through(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelConfig(BridgeSection):
    preset: str | None = None
    """An architecture by name, trained from scratch. `wan-1.3b` unless `pretrained` is given."""
    pretrained: str | None = None
    """Weights and architecture from a hub id, a Diffusers pipeline folder, or a run folder of either engine."""
    expert: Literal["high_noise", "low_noise"] | None = None
    """Train only this expert of a model that has two. By default both train, one after the other."""
    num_layers: PositiveInt | None = None
    """Changes the preset's depth."""
    hidden_size: PositiveInt | None = None
    """Changes the preset's width."""
    ffn_hidden_size: PositiveInt | None = None
    """Changes the preset's MLP width."""
    num_attention_heads: PositiveInt | None = None
    """Changes the preset's head count."""
    tensor_model_parallel_size: PositiveInt = 1
    """Ranks that split each block's heads and MLP."""
    sequence_parallel: bool = False
    """Also split the tokens over the tensor-parallel ranks between the matmuls."""
    context_parallel_size: PositiveInt = 1
    """Ranks that split each pack's tokens."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Stages that split the blocks (Megatron)."""
    recompute_granularity: Literal["auto", "selective", "full"] | None = "auto"
    """`full` runs blocks again in the backward pass, `selective` all but their attention, and `null` nothing.
    `auto` takes the least that fits the GPU."""
    recompute_method: Literal["uniform", "block"] | None = None
    """`uniform` recomputes every block, and `block` the first `recompute_num_layers` of each stage."""
    recompute_num_layers: PositiveInt | None = None
    """How many blocks `block` recomputes."""
    compile: bool | None = None
    """Fuse the pointwise work. By default on a GPU, and on a CPU if the model or its packs repay compiling."""
    fp8: Literal["hybrid", "e4m3"] | None = None
    """Run the blocks' linears in FP8, which changes the numbers. `hybrid` gives gradients E5M2's wider range."""
    attention_density: Density = 1.0
    """The share of its own sample's tiles that a token attends to. Below 1, attention is sparse."""
    attention_ease_iters: NonNegativeInt = 0
    """Steps over which the density falls from 1, to ease in a model that was trained dense."""
    attention_dense_iters: NonNegativeInt = 0
    """The run's last steps that are dense again, which gives weights that stock Diffusers can run."""
    routing_share: Decay = 0.0
    """In training, the share of each sample's tokens that goes around the middle blocks."""
    routing_outer_layers: PositiveInt = 2
    """The blocks at each end of the model that see every token."""
    routing_dense_iters: NonNegativeInt = 0
    """The run's last steps, in which no token is routed."""


class DatasetConfig(Section):
    path: str | None = None
    """A prepared dataset, or an Energon metadataset that blends several."""
    task_encoder_seq_length: PositiveInt | None = None
    """Tokens in a pack. By default, those of the longest sample."""
    packing_buffer_size: PositiveInt | None = None
    """How many samples are sorted into packs at a time. By default, enough to fill and balance them."""
    num_workers: NonNegativeInt = 2
    """Threads that read ahead on each rank. They never change the order."""
    mock: bool = False
    """Train on random latents."""
    mock_shapes: list[tuple[PositiveInt, PositiveInt, PositiveInt]] = Field([(21, 60, 104)], min_length=1)
    """The latent frames, height and width of each mock sample in an epoch."""
    mock_text_tokens: Annotated[int, Field(ge=1, le=MAX_TEXT_TOKENS)] = 128
    """The length of mock captions."""


class TrainConfig(BridgeSection):
    train_iters: PositiveInt = 1000
    """Optimizer steps in the whole run."""
    global_batch_size: PositiveInt | None = None
    """Packs in a step. By default one for each data-parallel rank; a resumed run keeps its own."""
    eval_interval: PositiveInt | None = None
    """Steps between validations and sample videos. None by default."""
    eval_iters: NonNegativeInt = 4
    """A validation reads at most this many global batches of the held-out split."""


class OptimizerConfig(BridgeSection):
    optimizer: OptimizerName = "adam"
    """`adam` is AdamW. `muon` is Muon for the blocks' matrices, at AdamW's scale, and AdamW for all else."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate. To fine-tune all of `model.pretrained`, the default is 5e-6 instead."""
    min_lr: NonNegativeFloat = 0.0
    """Where a decaying schedule ends."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled decay of matrices. Biases and norm gains have none."""
    adam_beta1: Decay = 0.9
    """Adam's momentum."""
    adam_beta2: Decay = 0.999
    """The decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    muon_momentum: Decay = 0.95
    """Muon's momentum."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""


class SchedulerConfig(Section):
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """The shape of the schedule after the warm-up."""
    lr_warmup_iters: NonNegativeInt = 0
    """Steps of linear warm-up."""
    lr_decay_iters: PositiveInt | None = None
    """The step at which the decay ends. By default, the last."""


class DdpConfig(BridgeSection):
    use_megatron_fsdp: bool = False
    """Shard weights, gradients and optimizer state with Megatron-FSDP (Megatron)."""


class FsdpConfig(Section):
    replicas: PositiveInt = 1
    """Hybrid sharding: the data-parallel ranks form this many groups, each with a whole model (AutoModel)."""
    cpu_offload: bool = False
    """Keep parameters, gradients and optimizer state in host memory (AutoModel)."""


class DistConfig(BridgeSection):
    distributed_timeout_minutes: PositiveFloat = 30
    """How long a rank waits for the others."""


class CheckpointConfig(BridgeSection):
    save: Folder | None = None
    """The run folder; the same command again resumes it. By default a new one under `runs/`; `null` saves nothing."""
    load: Folder | None = None
    """A run folder to continue from, while `save` has no checkpoint of its own."""
    save_interval: PositiveInt | None = 500
    """Steps between checkpoints. The last step is always saved."""
    most_recent_k: PositiveInt | Literal[-1] = 3
    """How many checkpoints to keep; -1 keeps all."""
    load_optim: bool = True
    """With `false`, `load` gives only the weights, and the run starts at step 1."""
    save_consolidated: bool = False
    """Also write each checkpoint's weights as one Diffusers model (AutoModel)."""


class DiffusionConfig(Section):
    objective: ObjectiveName | None = None
    """Flow matching or EDM. By default, that of `model.pretrained`, or else flow matching for Wan and EDM for DiT."""
    mode: TrainingMode | None = None
    """The flow-matching preset that the next three keys default to: `finetune`, unless `--training-mode` sets it."""
    shift: PositiveFloat | None = None
    """Flow matching: above 1 it moves the noise levels towards pure noise."""
    logit_std: PositiveFloat | None = None
    """Flow matching: the deviation of the logit-normal draws."""
    uniform_share: Share | None = None
    """Flow matching: the share of draws that are uniform, and not logit-normal."""
    weight_by_noise: bool = False
    """Flow matching: weight each sample's loss by 1 + shift * level."""
    log_sigma_mean: Annotated[float, Field(ge=-10, le=10)] | None = None
    """EDM: the mean of the noise levels' logarithm, by default -0.4. Larger samples want more."""
    log_sigma_std: Annotated[float, Field(gt=0, le=5)] | None = None
    """EDM: its deviation, by default 1."""
    caption_dropout: Share = 0.1
    """The share of samples that train on the empty caption, which guidance needs."""


class EmaConfig(Section):
    decay: Decay | None = None
    """Keep an exponential moving average of the weights, for `dfm export --ema`."""


class LoraConfig(Section):
    rank: PositiveInt | None = None
    """Train adapters of this rank on the blocks' linears, and freeze the model."""
    alpha: PositiveFloat | None = None
    """Adapters are scaled by alpha / rank. By default, the rank."""


class SamplesConfig(Section):
    prompts: list[str] = []
    """Prompts to generate from at every `train.eval_interval`."""
    height: PositiveInt | None = None
    """Their height. By default, that of the dataset's longest sample."""
    width: PositiveInt | None = None
    """Their width, likewise."""
    frames: PositiveInt | None = None
    """Their length, likewise."""
    steps: PositiveInt = 20
    """Denoising steps."""
    guidance: NonNegativeFloat = 5.0
    """The guidance scale."""


class LoggerConfig(BridgeSection):
    log_interval: PositiveInt = 1
    """Steps between the points sent to TensorBoard and wandb. `metrics.jsonl` has every step."""
    tensorboard_dir: Folder | None = None
    """By default, `tensorboard/` in the run folder."""
    wandb_project: str | None = None
    """Log to this wandb project."""
    wandb_exp_name: str | None = None
    """The wandb run's name. By default, the run folder's."""
    wandb_entity: str | None = None
    """The wandb team."""


class RngConfig(Section):
    seed: NonNegativeInt = 1234
    """Decides the initial weights, the data order and every noise draw."""


class Config(Section):
    engine: Engine
    """By default `megatron` where Bridge is installed, and otherwise `automodel`."""
    precision: Literal["bf16", "fp32"] = "bf16"
    """Of matmuls and attention. Master weights, timesteps, modulation, norms and RoPE are always fp32."""
    model: ModelConfig = ModelConfig()
    dataset: DatasetConfig = DatasetConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    ddp: DdpConfig = DdpConfig()
    fsdp: FsdpConfig = FsdpConfig()
    dist: DistConfig = DistConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    ema: EmaConfig = EmaConfig()
    lora: LoraConfig = LoraConfig()
    samples: SamplesConfig = SamplesConfig()
    logger: LoggerConfig = LoggerConfig()
    rng: RngConfig = RngConfig()

    def updated(self, section: str, **values: Any) -> Self:
        """A copy with some of a section's keys changed. They are not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


SECTIONS = {
    name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
}
