"""What one optimizer step trains on. Shapes are latent frames, height and width; a token is 2x2 of them."""

from dataclasses import dataclass, field

from dfm.grid import token_count
from dfm.models.architecture import Architecture
from dfm.models.families import PRESETS

TEXT_TOKENS = 128


@dataclass(frozen=True)
class Workload:
    preset: str
    layers: int
    shapes: list[tuple[int, int, int]]
    narrowed: dict[str, int] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        return {"num_layers": self.layers} | self.narrowed

    @property
    def architecture(self) -> Architecture:
        return PRESETS[self.preset].model_copy(update=self.sizes)

    @property
    def lengths(self) -> list[int]:
        return list(map(token_count, self.shapes))

    @property
    def flops(self) -> float:
        return sum(map(self.architecture.flops, self.lengths))


_NARROW = {"hidden_size": 256, "ffn_hidden_size": 1536, "num_attention_heads": 2}
_CPU_MIX = [(3, 32, 32), (2, 24, 32), (1, 32, 32), (1, 24, 40), (1, 40, 24), (1, 20, 24)]
_GPU_CLIPS = [(9, 60, 104), (5, 40, 72), (5, 72, 40)]
_GPU_IMAGES = [(1, 60, 104), (1, 64, 64), (1, 48, 80)] * 2 + [(1, 104, 60), (1, 80, 48), (1, 56, 72), (1, 72, 48)]

WORKLOADS = {
    "cpu": {
        "clip": Workload("wan-1.3b", 2, [(5, 40, 40)]),
        "images": Workload("wan-1.3b", 2, [(1, 32, 32)] * 8),
        "mixed": Workload("wan-1.3b", 2, _CPU_MIX),
        "long": Workload("wan-1.3b", 2, [(20, 40, 80)], _NARROW),
    },
    "cuda": {
        "clip": Workload("wan-1.3b", 30, [(21, 60, 104)]),
        "images": Workload("wan-1.3b", 30, [(1, 60, 104)] * 21),
        "mixed": Workload("wan-1.3b", 30, _GPU_CLIPS + _GPU_IMAGES),
        "14b": Workload("wan-14b", 6, [(24, 60, 104)]),
        "small": Workload("wan-1.3b", 30, [(5, 40, 72)]),
    },
}
