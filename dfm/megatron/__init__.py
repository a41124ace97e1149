"""The Megatron-Bridge engine. Its entry point is `dfm.megatron.engine.run`."""

from dfm.megatron import compat

compat.import_bridge()  # every module here imports Bridge, which fails until this has run
