"""The names by which Diffusers and ComfyUI know Wan."""

from typing import Any

from torch import Tensor

from dfm.models.architecture import Architecture

_ORIGINAL_NAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "net.0.proj": "0",
    "net.2": "2",
}


def pipeline_entries(architecture: Architecture, boundary: float | None) -> dict[str, Any]:
    """What model_index.json says beside the components that are there."""
    absent = ("transformer_2", *(("image_encoder", "image_processor") if architecture.condition_channels else ()))
    return {
        "_class_name": "WanImageToVideoPipeline" if architecture.condition_channels else "WanPipeline",
        "boundary_ratio": boundary,
        "expand_timesteps": architecture.takes_first_frame,
        **{name: [None, None] for name in absent},
    }


def read_lora(source: str) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors and PEFT settings of a LoRA in any form that Diffusers converts."""
    from diffusers.loaders import WanLoraLoaderMixin

    return WanLoraLoaderMixin.lora_state_dict(source, use_safetensors=True, return_lora_metadata=True)


def comfy_name(linear: str) -> str:
    """ComfyUI keeps the module names of Wan's original code."""
    for ours, theirs in _ORIGINAL_NAMES.items():
        linear = linear.replace(ours, theirs)
    return f"diffusion_model.{linear}"
