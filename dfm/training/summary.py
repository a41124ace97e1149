"""The few lines that a run prints when it starts."""

import torch

from dfm import ranks
from dfm.config.checks import data_parallel_size
from dfm.training.memory import Recomputation
from dfm.training.setup import Setup


def summary(setup: Setup, device: torch.device, fused: bool, recomputation: Recomputation) -> str:
    config, record, model = setup.config, setup.record, setup.config.model
    architecture = record.architecture
    millions = (architecture.num_layers * architecture.block_parameters + architecture.outer_parameters) / 1e6
    splits = {
        "DP": data_parallel_size(config, ranks.world_size()),
        "TP+SP" if model.sequence_parallel else "TP": model.tensor_model_parallel_size,
        "CP": model.context_parallel_size,
        "PP": model.pipeline_model_parallel_size,
    }
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    rows: dict[str, list[object]] = {
        "model": [
            f"{architecture.family}, {architecture.num_layers} layers of width {architecture.hidden_size}",
            f"{millions:,.1f}M parameters",
            f"from {record.origin.named or 'scratch'}",
            config.model.expert and f"the {config.model.expert} expert",
            record.lora and f"LoRA rank {record.lora[0]}",
            model.attention_density < 1 and f"attention density {model.attention_density:g}",
            model.routing_share and f"{model.routing_share:.0%} of tokens routed",
        ],
        "data": [
            f"{config.dataset.path or 'mock'}, {setup.source.samples:,} samples",
            f"{config.train.global_batch_size} x {setup.loader.pack_tokens:,} tokens a step",
        ],
        "engine": [
            f"{config.engine} on {ranks.world_size()} x {hardware}",
            *(f"{name} {size}" for name, size in splits.items() if size > 1),
            config.precision,
            record.optimizer == "muon" and "Muon",
            "fused" if fused else "not fused",
            *(f"{kind} recomputation of {count} blocks" for kind, count in vars(recomputation).items() if count),
        ],
        "run": [
            str(config.checkpoint.save or "not saved"),
            setup.resume and f"resumed after step {setup.resume.step}",
            f"{config.train.train_iters:,} steps",
        ],
    }
    return "\n".join(f"{name:8}{', '.join(map(str, filter(None, parts)))}" for name, parts in rows.items())
