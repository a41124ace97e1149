"""Train video diffusion transformers: one model, one objective, one config, two engines."""
