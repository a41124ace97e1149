"""What to generate, and whether a model can. Nothing here imports torch."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from dfm.config.encoders import EncoderSpec
from dfm.errors import UserError
from dfm.grid import PATCH

PACK_TOKENS = 32768
"""Clips are denoised in packs of this many, which keep a GPU busy. A longer clip has a pack to itself."""


class Size(NamedTuple):
    frames: int
    height: int
    width: int

    @classmethod
    def of_grid(cls, grid: tuple[int, int, int], encoders: EncoderSpec) -> Self:
        side = _token_side(encoders)
        return cls((grid[0] - 1) * encoders.time_stride + 1, grid[1] * side, grid[2] * side)

    def with_aspect(self, height: int, width: int, encoders: EncoderSpec) -> Self:
        """About the same area, in the shape of `height` by `width`."""
        side, scale = _token_side(encoders), math.sqrt(self.height * self.width / (height * width))
        height, width = (side * max(1, round(scale * extent / side)) for extent in (height, width))
        return self._replace(height=height, width=width)

    def latent_shape(self, encoders: EncoderSpec) -> tuple[int, int, int, int]:
        frames, stride = (self.frames - 1) // encoders.time_stride + 1, encoders.space_stride
        return encoders.latent_channels, frames, self.height // stride, self.width // stride

    def check(self, encoders: EncoderSpec, named: str = "--{}") -> Self:
        """`named` turns a field into the name by which the user sets it."""
        side = _token_side(encoders)
        for field, value, least, step in zip(
            self._fields, self, (1, side, side), (encoders.time_stride, side, side), strict=True
        ):
            if value < least or (value - least) % step:
                lower = value - (value - least) % step
                near = " or ".join(str(option) for option in (lower, lower + step) if option >= least) or least
                form = f"{step}n+1 frames" if field == "frames" else f"multiples of {step}"
                raise UserError(f"{named.format(field)} is {value}, but the model makes {form}; use {near}")
        return self


def _token_side(encoders: EncoderSpec) -> int:
    return PATCH[1] * encoders.space_stride


class Prompt(BaseModel):
    """One clip to generate. What is left out comes from the command's options, and then from the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: str
    negative_prompt: str | None = None
    frames: PositiveInt | None = None
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    image: Path | None = None

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{where}{next(iter(problem['loc']), 'the line')}: {problem['msg'].lower()}") from None

    def size(self, default: Size) -> Size:
        return default._replace(**self.model_dump(include=set(Size._fields), exclude_none=True))


def read_prompts(file: Path) -> list[Prompt]:
    """One prompt a line or, in a .jsonl file, one `Prompt` a line, with images relative to the file."""
    if file.suffix.lower() in (".json", ".csv"):
        raise UserError(f"{file} is not a list of prompts; give a .txt file with one a line, or a .jsonl file")
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UserError(f"cannot read the prompts in {file} ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    prompts = [_parse_line(file, number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not prompts:
        raise UserError(f"{file} holds no prompts; write one a line")
    return prompts


def _parse_line(file: Path, number: int, line: str) -> Prompt:
    if file.suffix.lower() != ".jsonl":
        return Prompt(prompt=line)
    where = f"{file}, line {number}, "
    try:
        prompt = Prompt.parse(json.loads(line), where)
    except json.JSONDecodeError:
        raise UserError(f'{where}is not JSON; write it as {{"prompt": "a cat"}}') from None
    return prompt.model_copy(update={"image": prompt.image and file.parent / prompt.image})
