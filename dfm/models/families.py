"""Every model family. A new one is a folder beside this file, and an entry in each name below."""

from dfm.models.architecture import Architecture
from dfm.models.dit import architecture as dit
from dfm.models.wan import architecture as wan

type AnyArchitecture = wan.WanArchitecture | dit.DiTArchitecture

FAMILIES: tuple[type[Architecture], ...] = (wan.WanArchitecture, dit.DiTArchitecture)
PRESETS: dict[str, Architecture] = {**wan.PRESETS, **dit.PRESETS}
DEFAULT_PRESET = "wan-1.3b"
