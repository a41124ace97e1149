"""The keys in NVIDIA's DFM recipes that say nothing new. They are checked against what they repeat, and dropped."""

from typing import Any

from dfm.errors import UserError

_UNUSED = ("model.seq_length", "dataset.seq_length")

_REPEATS = {
    "model.crossattn_emb_size": "model.hidden_size",
    "dataset.global_batch_size": "train.global_batch_size",
    "dataset.micro_batch_size": "train.micro_batch_size",
    "dist.use_megatron_fsdp": "ddp.use_megatron_fsdp",
}

_ONE_VALUE = {
    "model.qkv_format": ("thd", "samples are always packed"),
    "train.micro_batch_size": (1, "a micro-batch is one pack, so raise dataset.task_encoder_seq_length instead"),
}


def absorb_repeats(values: dict[str, Any]) -> None:
    def pop(key: str) -> Any:
        section, name = key.split(".")
        return values.get(section, {}).pop(name, None)

    for key in _UNUSED:
        pop(key)
    for key, original in _REPEATS.items():
        section, name = original.split(".")
        if (value := pop(key)) is not None and (
            first := values.setdefault(section, {}).setdefault(name, value)
        ) != value:
            raise UserError(f"{key}={value} repeats {original}={first} and disagrees; remove it or make them equal")
    for key, (only, reason) in _ONE_VALUE.items():
        if (value := pop(key)) not in (None, only):
            raise UserError(f"{key}={value} must be {only}: {reason}")
    expected = "fsdp_dtensor" if values.get("ddp", {}).get("use_megatron_fsdp") else "torch_dist"
    if (value := pop("checkpoint.ckpt_format")) not in (None, expected):
        raise UserError(f"checkpoint.ckpt_format={value} does not go with ddp.use_megatron_fsdp as set; remove it")
