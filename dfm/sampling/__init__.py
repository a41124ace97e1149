"""From prompts to latents with any packed model: what `dfm generate` and a training run's sample videos share."""
