"""Write docs/config.md from the schema: python -m dfm.config.reference > docs/config.md"""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from dfm.config.bridge_keys import PASS_THROUGH
from dfm.config.schema import SECTIONS, Config

_INTRODUCTION = """\
# Config reference

<!-- Made from dfm/config/schema.py by `python -m dfm.config.reference`. -->

One schema serves both engines. Overrides such as `optimizer.lr=1e-4` win over `--config-file`, and a file wins over the
one that it names with `base: PATH`. Values may use OmegaConf's `${oc.env:NAME,default}`. A config file may have 1 MiB.
An unknown key is an error, and so is one that would have no effect."""


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [value for value in get_args(annotation) if isinstance(value, str)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _row(key: str, field: FieldInfo) -> str:
    default = "" if field.is_required() or field.default is None else f"`{json.dumps(field.default).strip('"')}`"
    meaning = " ".join((field.description or "").split())
    if any(f"`{choice}`" not in meaning for choice in _choices(field.annotation)):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in _choices(field.annotation))}."
    return f"| `{key}` | {default} | {meaning} |"


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    rows = (_row(prefix + name, field) for name, field in fields.items())
    return "\n".join(["| Key | Default | Meaning |", "| --- | --- | --- |", *rows])


def _paragraphs() -> Iterator[str]:
    yield _INTRODUCTION
    yield _table("", {name: field for name, field in Config.model_fields.items() if name not in SECTIONS})
    for name, section in SECTIONS.items():
        yield f"## {name}"
        yield _table(f"{name}.", section.model_fields)
        if passed := sorted(PASS_THROUGH.get(name, ())):
            yield f"Passed to Megatron-Bridge as they are: {', '.join(f'`{key}`' for key in passed)}."


def reference() -> str:
    return "\n\n".join(_paragraphs()) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
