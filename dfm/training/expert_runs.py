"""One `dfm train` command on a model of two experts is two runs, one after the other."""

from pathlib import Path

from dfm.config.schema import Config
from dfm.errors import UserError
from dfm.training.experts import EXPERTS, expert_name, holds_experts
from dfm.training.origin import resolve_pretrained
from dfm.training.run_folder import RunFolder


def runs_of(config: Config) -> list[Config]:
    """The config itself or, for a model of two experts, one for each, whose run folder lies within the given one."""
    save = config.checkpoint.save
    if save and RunFolder(save).exists:
        return [config]
    experts = [config.model.expert] if config.model.expert else _experts_to_train(config)
    if save and holds_experts(save) and not experts:
        raise UserError(
            f"checkpoint.save={save} holds the runs of two experts, and the model has one; name a new folder"
        )
    return [_for_expert(config, name) for name in experts] or [config]


def _experts_to_train(config: Config) -> list[str]:
    save, load = config.checkpoint.save, config.checkpoint.load
    if save and all(RunFolder(save / name).exists for name in EXPERTS):
        return list(EXPERTS)
    source = str(load) if load and (holds_experts(load) or RunFolder(load).exists) else config.model.pretrained
    if not source:
        return []
    if (run := RunFolder(Path(source).expanduser())).exists:
        origin = run.record().origin
        return [expert_name(origin.component)] if origin.boundary else []
    return list(EXPERTS) if holds_experts(run.path) or resolve_pretrained(source)[1].boundary else []


def _for_expert(config: Config, name: str) -> Config:
    save, load, logger = config.checkpoint.save, config.checkpoint.load, config.logger
    if load and not RunFolder(load).exists:
        load /= name
    config = config.updated("model", expert=name).updated("checkpoint", save=save and save / name, load=load)
    return config.updated(
        "logger",
        tensorboard_dir=logger.tensorboard_dir and logger.tensorboard_dir / name,
        wandb_exp_name=logger.wandb_exp_name and f"{logger.wandb_exp_name}-{name}",
    )
