"""Parse caption files. Text stays text: `null`, `007` and `1e3` are captions like any other."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from dfm.data.media.clips import Span
from dfm.errors import UserError

MAX_TABLE_BYTES = 2**30
MAX_SIDECAR_BYTES = 2**24
PATH_FIELDS = ("file_name", "filename", "video", "video_path", "path", "image", "image_path")
CAPTION_FIELDS = ("caption", "captions", "prompt", "text", "cap", "vila_caption")
_FIELDS = frozenset((*PATH_FIELDS, *CAPTION_FIELDS, "start_frame", "end_frame"))
_TITLE_ROWS = 20
_WANTED = f"a path ({', '.join(PATH_FIELDS)}) and a caption ({', '.join(CAPTION_FIELDS)})"


class Entry(NamedTuple):
    """What one row says about one file."""

    path: str  # as written
    captions: tuple[str, ...]
    span: Span = Span()


def read_text(file: Path, limit: int = MAX_TABLE_BYTES) -> str:
    try:
        if file.stat().st_size > limit:
            raise UserError(f"{file} is above the limit of {limit // 2**20} MiB; split the captions over subfolders")
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}; fix or remove it") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text, as it has NUL bytes; save it again as UTF-8")
    return text


def read_sidecar(file: Path) -> tuple[str, ...]:
    text = read_text(file, MAX_SIDECAR_BYTES).strip()
    if file.suffix.lower() == ".txt" or not text:
        return _texts(text, file)
    record = _parse_json(text, file)
    return _captions(_fields(record.items(), file), file) if isinstance(record, dict) else ()


def read_table(file: Path) -> Iterator[Entry]:
    text = read_text(file)
    if not text.strip():
        return
    match file.suffix.lower():
        case ".csv" | ".tsv":
            yield from _read_csv(text, file)
        case ".jsonl":
            for number, line in enumerate(_lines(text), 1):
                if line.strip():
                    where = f"{file}, line {number}"
                    yield _record(_parse_json(line, where), where)
        case _:
            content = _parse_json(text, file)
            if isinstance(content, dict):
                for path, value in content.items():
                    where = f"{file}, entry {path!r}"
                    record = value if isinstance(value, dict) else {"caption": value}
                    yield _record(record | {"file_name": path}, where)
            else:
                records = content if isinstance(content, list) else [content]
                yield from (_record(record, f"{file}, entry {number}") for number, record in enumerate(records, 1))


def read_lists(paths_file: Path, captions_file: Path) -> Iterator[Entry]:
    """Line n of one file goes with line n of the other. Blank lines count, so that no caption slips by one."""
    paths, captions = (list(_lines(read_text(file).rstrip())) for file in (paths_file, captions_file))
    if len(paths) != len(captions):
        raise UserError(
            f"{paths_file} has {len(paths)} lines but {captions_file} has {len(captions)}; give each file one caption"
        )
    for number, (path, caption) in enumerate(zip(paths, captions, strict=True), 1):
        if path.strip():
            yield Entry(path.strip(), _texts(caption.strip(), captions_file))
        elif caption.strip():
            raise UserError(f"{paths_file}, line {number} is blank but has a caption in {captions_file}; align the two")


def _lines(text: str) -> Iterator[str]:
    """Unlike `splitlines`, this is lazy, and leaves alone the other separators that a caption may hold."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _find_header(lines: Sequence[str], file: Path) -> tuple[int, str, list[str]]:
    """The first line that names a path and a caption: its number, the delimiter that makes it do so, and its names."""
    for (number, line), delimiter in product(enumerate(lines, 1), ",;\t|"):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
        names = [_name(cell) for cell in cells]
        if set(names) & set(PATH_FIELDS) and set(names) & set(CAPTION_FIELDS):
            return number, delimiter, names
    raise UserError(f"{file} has no header row; add one that names {_WANTED}")


def _read_csv(text: str, file: Path) -> Iterator[Entry]:
    lines = _lines(text)
    head = list(islice(lines, _TITLE_ROWS))
    skip, delimiter, header = _find_header(head, file)
    while not header[-1]:
        header.pop()
    rows = csv.reader(chain(head[skip:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            cells, where = [cell.strip() for cell in row], f"{file}, line {skip + rows.line_num}"
            if any(cells[len(header) :]):
                raise UserError(f"{where} has more cells than the header; put quotes around text with {delimiter!r}")
            if any(cells):
                yield _entry(_fields(zip(header, cells, strict=False), where), where)
    except csv.Error as error:
        raise UserError(f"{file}, line {skip + rows.line_num} is not valid CSV ({error}); check its quotes") from None


def _parse_json(text: str, where: object) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise UserError(f"{where} gives {key!r} twice, with different values; keep one, or make them a list")
        return found

    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON ({error}); fix or remove it") from None


def _name(field: str) -> str:
    return "_".join(field.lower().replace("-", " ").split())


def _fields(pairs: Iterable[tuple[str, Any]], where: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if (name := _name(key)) in _FIELDS and value not in (None, "") and fields.setdefault(name, value) != value:
            raise UserError(f"{where} has two different values for {name}; keep one")
    return fields


def _record(record: Any, where: str) -> Entry:
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object; give each entry {_WANTED}")
    return _entry(_fields(record.items(), where), where)


def _entry(fields: Mapping[str, Any], where: str) -> Entry:
    path = next((fields[name] for name in PATH_FIELDS if name in fields), None)
    if not isinstance(path, str):
        raise UserError(f"{where} names no file; give each entry {_WANTED}")
    start, end = (_frame_number(fields, name, where) for name in ("start_frame", "end_frame"))
    if end is not None and end < (start or 0):
        raise UserError(f"{where} has end_frame {end} before start_frame {start}; swap or fix them")
    return Entry(path.strip(), _captions(fields, where), Span(start or 0, None if end is None else end + 1))


def _frame_number(fields: Mapping[str, Any], name: str, where: str) -> int | None:
    if name not in fields:
        return None
    if whole := re.fullmatch(r"([0-9]{1,12})(\.0)?", str(fields[name])):
        return int(whole[1])
    raise UserError(f"{where} has {name} {fields[name]!r}; give a whole number of frames from 0")


def _captions(fields: Mapping[str, Any], where: object) -> tuple[str, ...]:
    found = {name: texts for name in CAPTION_FIELDS if (texts := _texts(fields.get(name), where))}
    if len(set(found.values())) > 1:
        raise UserError(f"{where} has different captions in {' and '.join(found)}; keep one, or rename the other")
    return next(iter(found.values()), ())


def _texts(value: Any, where: object) -> tuple[str, ...]:
    values = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not all(isinstance(item, str) and not re.search("[\ud800-\udfff]", item) for item in values):
        raise UserError(f"{where} has a caption that is not text; give a string, or a list of strings")
    return tuple(item for item in values if item.strip())
