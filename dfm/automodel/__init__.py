"""The NeMo AutoModel engine: FSDP2 over the data- and context-parallel ranks, around the model's own TP and CP."""
