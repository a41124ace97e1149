"""Describe and compare encoders from their configs and a few rows of their weights."""

from pathlib import Path

from dfm.config.encoders import BUILTIN, EncoderSpec
from dfm.encoders import builtin
from dfm.encoders.fingerprint import fingerprint
from dfm.encoders.sources import MODEL_INDEX, NOTES, canonical, fetch, read_json
from dfm.encoders.text import find_text_encoder
from dfm.encoders.vae import LatentSpace, find_vae
from dfm.errors import UserError

_SHAPES = {
    "latent_channels": "latent channels",
    "time_stride": "frames to a latent frame",
    "space_stride": "pixels to a latent's side",
    "text_width": "text channels",
    "condition_channels": "image-to-video channels",
    "image_width": "CLIP channels",
}


def describe_pair(vae: str | Path, text_encoder: str | Path, fingerprints: bool = True) -> EncoderSpec:
    """Each is `builtin`, or a hub id or folder that holds the encoder or a pipeline with it.

    Without `fingerprints` only configs are read, so no weights are downloaded.
    """
    found_vae, found_text = find_vae(vae), find_text_encoder(text_encoder)
    space = LatentSpace.of(found_vae) if found_vae else LatentSpace.builtin()
    vae_print = None if found_vae else builtin.FINGERPRINT
    text_print = None if found_text else builtin.FINGERPRINT
    if fingerprints and found_vae:
        # Only the encoder's convolutions: a retrained decoder keeps the latent space, and attention has had two names.
        vae_print = fingerprint(found_vae, "encoder.", 4, space.mean, space.scale)
    if fingerprints and found_text:
        text_print = fingerprint(found_text, "encoder.block.", 2)
    wan_5b = found_vae is not None and found_vae.kind == "AutoencoderKLWan" and space.space_stride == 16
    return EncoderSpec(
        vae=canonical(vae) if found_vae else BUILTIN,
        text_encoder=canonical(text_encoder) if found_text else BUILTIN,
        vae_fingerprint=vae_print,
        text_fingerprint=text_print,
        latent_channels=space.channels,
        time_stride=space.time_stride,
        space_stride=space.space_stride,
        text_width=found_text.config["d_model"] if found_text else builtin.TEXT_WIDTH,
        fps=24 if wan_5b else 16,
    )


def describe(model: str | Path, fingerprints: bool = True) -> EncoderSpec:
    """The encoders of `builtin` or of a pipeline, with all that its transformer needs stored."""
    if model == BUILTIN:
        return describe_pair(BUILTIN, BUILTIN)
    root = fetch(str(model))
    if not (root / MODEL_INDEX).is_file():
        raise UserError(
            f"{model} has no {MODEL_INDEX}, so it is not a Diffusers pipeline; "
            "use one such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or name the VAE and the text encoder one by one"
        )
    spec = describe_pair(model, model, fingerprints)
    if (root / NOTES).is_file() and (fps := read_json(root / NOTES).get("fps")):
        spec = spec.model_copy(update={"fps": fps})
    configs = sorted(root.glob("transformer*/config.json"))
    transformer = read_json(configs[0]) if configs else {}
    if transformer.get("_class_name") != "WanTransformer3DModel":
        return spec
    extra = transformer["in_channels"] - spec.latent_channels
    if extra not in (0, spec.time_stride + spec.latent_channels) or transformer.get("pos_embed_seq_len"):
        raise UserError(f"{model} is conditioned on more than a first frame; use a text- or image-to-video pipeline")
    return spec.model_copy(update={"condition_channels": extra, "image_width": transformer.get("image_dim")})


def mismatch(data: EncoderSpec, model: EncoderSpec) -> str | None:
    """Why data from one set of encoders does not fit a model made for another, or None if it does."""
    for name, meaning in _SHAPES.items():
        ours, theirs = getattr(data, name), getattr(model, name)
        if ours != theirs:
            return f"the data has {ours or 0} {meaning}, and the model takes {theirs or 0}"
    for kind, name, source in (("VAE", "vae_fingerprint", "vae"), ("text encoder", "text_fingerprint", "text_encoder")):
        ours, theirs = getattr(data, name), getattr(model, name)
        if ours and theirs and ours != theirs:
            return (
                f"the data's {kind} ({getattr(data, source)}) has other weights than that of {getattr(model, source)}"
            )
    return None


def require_unchanged(spec: EncoderSpec) -> tuple[str, str]:
    """The VAE and text encoder that a dataset or run recorded, if they are still what they were."""
    if spec.vae is None or spec.text_encoder is None:
        raise UserError("the encoders are unknown, as for mock data or an import without --model; train on other data")
    now = describe_pair(spec.vae, spec.text_encoder)
    if reason := mismatch(spec.model_copy(update={"condition_channels": 0, "image_width": None}), now):
        raise UserError(f"the encoders have changed since the data was prepared: {reason}; put the old ones back")
    return spec.vae, spec.text_encoder
