"""From a YAML file and dotted overrides to a checked `Config`."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from dfm.config import nvidia
from dfm.config.bridge_keys import PASS_THROUGH
from dfm.config.checks import check
from dfm.config.schema import SECTIONS, Config
from dfm.errors import UserError


def bridge_is_installed() -> bool:
    return any(distributions(name="megatron-bridge"))


def load_config(
    file: Path | str | None = None, overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Config:
    """Overrides such as `optimizer.lr=1e-4` win over the file, and the file over `defaults`."""
    engine = {"engine": "megatron" if bridge_is_installed() else "automodel"}
    try:
        layers = [engine, dict(defaults or {}), *(_read(Path(file)) if file else []), *map(_parse, overrides)]
        values: Any = OmegaConf.to_container(OmegaConf.merge(*layers), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    values = {key: value for key, value in values.items() if value is not None}  # a heading with nothing under it
    for name in SECTIONS:
        if not isinstance(values.get(name, {}), dict):
            raise UserError(f"{name}={values[name]!r} is not valid: {name} holds keys, which docs/config.md lists")
    nvidia.absorb_repeats(values)
    _refuse_unknown_keys(values)
    if _is_full_fine_tune(values):  # a rate that suits new weights or adapters would wreck trained ones
        values.setdefault("optimizer", {}).setdefault("lr", 5e-6)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        hint = "; put quotes around text" if problem["type"] in ("string_type", "path_type") else ""
        raise UserError(f"{key}={problem['input']!r} is not valid: {problem['msg'].lower()}{hint}") from None
    check(config)
    return config


def _is_full_fine_tune(values: dict[str, Any]) -> bool:
    model, lora, diffusion = (values.get(name, {}) for name in ("model", "lora", "diffusion"))
    return bool(model.get("pretrained")) and not lora.get("rank") and diffusion.get("mode") != "pretrain"


def dump_config(config: Config) -> str:
    return OmegaConf.to_yaml(_escape(config.model_dump(mode="json")))


def _escape(value: Any) -> Any:
    """Resolved text must not be taken for an interpolation when the file is read again."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


_MAX_BYTES = 1 << 20


def _read(file: Path, within: tuple[Path, ...] = ()) -> list[DictConfig]:
    """The file, after any that it builds on with `base: PATH`."""
    if not file.is_file():
        raise UserError(f"the config file {file} does not exist; check the path")
    if file.resolve() in within:
        raise UserError(f"{file} is its own base; remove one `base:` line")
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is larger than 1 MiB, the limit for a config; check that it is the right file")
    try:
        layer = OmegaConf.load(file)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(layer, DictConfig):
        raise UserError(f"{file} must hold `key: value` lines, and holds a list")
    base = layer.pop("base", None)
    return [*(_read(file.parent / str(base), (*within, file.resolve())) if base else []), layer]


def _parse(override: str) -> DictConfig:
    if "=" not in override:
        raise UserError(f"{override!r} is not an override; write it as key=value, such as train.train_iters=100")
    try:
        return OmegaConf.from_dotlist([override])
    except yaml.YAMLError:
        raise UserError(f"the value in {override!r} is not valid YAML; put quotes around text") from None


def _refuse_unknown_keys(values: dict[str, Any]) -> None:
    known = set(Config.model_fields)
    given = list(map(str, values))
    for name, section in SECTIONS.items():
        known |= {f"{name}.{key}" for key in (*section.model_fields, *PASS_THROUGH.get(name, ()))}
        given += [f"{name}.{key}" for key in values.get(name, ())]
    for key in given:
        if key not in known:
            elsewhere = sorted(name for name in known if name.partition(".")[2] == key.rpartition(".")[2])
            close = elsewhere or get_close_matches(key, known, n=1, cutoff=0.75)
            hint = f"did you mean {close[0]}?" if close else "docs/config.md lists the keys"
            raise UserError(f"unknown key {key}; {hint}")
