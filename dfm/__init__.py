"""Train video diffusion transformers: one model, one objective, one config, two engines."""

import logging

# On import, Diffusers warns that it cannot open checkpoints quantised by an older torchao. We load none.
logging.getLogger("diffusers.quantizers.torchao.torchao_quantizer").setLevel(logging.ERROR)
