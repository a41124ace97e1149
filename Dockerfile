# NVIDIA's PyTorch image brings CUDA, NCCL's plugins, a compiler and Transformer Engine. This file has not been built.
FROM nvcr.io/nvidia/pytorch:26.02-py3

WORKDIR /opt/dfm
COPY pyproject.toml requirements.lock README.md ./
COPY dfm dfm
COPY examples examples

# Transformer Engine is built against the image's own PyTorch, so that and its CUDA libraries stay as they are.
RUN grep -vE '^(torch|triton|nvidia-[a-z0-9-]+|cuda-[a-z]+)==' requirements.lock > /tmp/requirements.txt \
    && PIP_CONSTRAINT= pip install --no-cache-dir --no-deps --requirement /tmp/requirements.txt .

WORKDIR /workspace
CMD ["dfm", "--help"]
