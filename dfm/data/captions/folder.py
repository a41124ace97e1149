"""Walk a source folder, and pair each video or image with its captions."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dfm.data.captions.tables import Entry, read_lists, read_sidecar, read_table
from dfm.data.manifest import Skipped
from dfm.data.media.clips import IMAGE, VIDEO, Span
from dfm.errors import UserError

TABLES = frozenset(
    {
        "metadata.csv",
        "metadata.tsv",
        "metadata.json",
        "metadata.jsonl",
        "meta.json",
        "captions.json",
        "videos2caption.json",
    }
)
PATH_LISTS = ("videos.txt", "images.txt")
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt")
_SIDECARS = (".txt", ".json")
_HIDDEN_ON_WINDOWS = ("thumbs.db", "desktop.ini")

type Captions = dict[Span, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Captioned:
    source: str  # within the source folder
    captions: Captions


def scan(root: Path, ignore: Path | None = None) -> tuple[list[Captioned], list[Skipped]]:
    """Account for every visible file under `root`: as media with captions, as captions, or as skipped."""
    skipped: list[Skipped] = []
    files = list(_walk(root, "", {os.path.realpath(folder) for folder in (root, ignore) if folder}, skipped))
    media = [file for file in files if _is_media(file)]
    names = _Names((source, source) for source in media)
    stems = _Names((posixpath.splitext(source)[0], source) for source in media)
    found: dict[str, tuple[str, Captions]] = {}

    def record(source: str, origin: str, captions: Captions) -> None:
        first, known = found.setdefault(source, (origin, captions))
        if known is not captions and _essence(known) != _essence(captions):
            raise UserError(f"{root / first} and {root / origin} disagree on the caption of {source}; keep one of them")

    others = []
    for file in files:
        stem, suffix = posixpath.splitext(file)
        if suffix.lower() in _SIDECARS and (owners := stems.find(stem) or names.find(stem)):
            if texts := read_sidecar(root / file):
                for source in owners:
                    record(source, file, {Span(): texts})
        elif not _is_media(file):
            others.append(file)
    for table, entries in _tables(root, others, skipped):
        for source, captions in _match(root, table, entries, names, skipped).items():
            record(source, table, captions)
    skipped += [Skipped(source, "has no caption") for source in media if source not in found]
    return [Captioned(source, found[source][1]) for source in media if source in found], skipped


def _is_media(file: str) -> bool:
    return bool(VIDEO.search(file) or IMAGE.search(file))


def _essence(captions: Captions) -> dict[Span, set[str]]:
    return {span: {text.strip() for text in texts} for span, texts in captions.items()}


def _walk(root: Path, folder: str, ancestors: set[str], skipped: list[Skipped]) -> Iterator[str]:
    """Links are followed, except back into a folder that they are in."""
    try:
        entries = sorted(os.scandir(root / folder), key=lambda entry: entry.name)
    except OSError as error:
        skipped.append(Skipped(folder or ".", f"cannot be listed: {error.strerror}"))
        return
    for entry in entries:
        name = posixpath.join(folder, entry.name)
        if entry.name.startswith(".") or entry.name.lower() in _HIDDEN_ON_WINDOWS:
            continue
        if re.search("[\ud800-\udfff]", name):
            skipped.append(Skipped(os.fsencode(name).decode(errors="backslashreplace"), "has a name that is not UTF-8"))
        elif os.path.isfile(entry):  # noqa: PTH113
            yield name
        elif not os.path.isdir(entry):  # noqa: PTH112
            skipped.append(Skipped(name, "is a broken link, or not a regular file"))
        elif (real := os.path.realpath(entry)) not in ancestors:
            yield from _walk(root, name, ancestors | {real}, skipped)


class _Names:
    """Looks files up as Windows and macOS do, where case and the form of accents don't count. An exact name wins."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._folded: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, source in pairs:
            self._folded[self._fold(name)].append((name, source))

    def find(self, name: str) -> list[str]:
        alike = self._folded.get(self._fold(name), [])
        return [source for known, source in alike if known == name] or [source for _, source in alike]

    @staticmethod
    def _fold(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()


def _tables(root: Path, files: list[str], skipped: list[Skipped]) -> Iterator[tuple[str, Iterator[Entry]]]:
    """The tables among files that are neither media nor sidecars. The rest are skipped."""
    names, used = _Names((file, file) for file in files), set()
    for file in files:
        folder, name = posixpath.split(file)
        if name.lower() in TABLES:
            used.add(file)
            yield file, read_table(root / file)
        elif name.lower() in PATH_LISTS:
            for captions in (match for other in CAPTION_LISTS for match in names.find(posixpath.join(folder, other))):
                used |= {file, captions}
                yield captions, read_lists(root / file, root / captions)
    skipped += [Skipped(file, "is not a video, an image, or the caption of one") for file in files if file not in used]


def _match(
    root: Path, table: str, entries: Iterable[Entry], names: _Names, skipped: list[Skipped]
) -> dict[str, Captions]:
    """Rows for the same frames of the same file give it several captions."""
    folder = posixpath.dirname(table)
    matched: dict[str, Captions] = defaultdict(dict)
    missing, homes = {}, set()
    for entry in entries:
        path = entry.path.replace("\\", "/")
        sources, home = next(
            ((found, home) for name, home in _readings(path, folder) if (found := names.find(name))), ([], None)
        )
        homes |= {home} - {None}
        if len(sources) > 1:
            raise UserError(f"{entry.path} in {root / table} could be {' or '.join(sources)}; write its exact name")
        if len(homes) > 1:
            raise UserError(f"{root / table} has absolute paths into different folders; make them relative to it")
        if not sources:
            missing[path] = Skipped(
                posixpath.join(folder, path), f"is listed in {table}, but there is no such video or image"
            )
        elif entry.captions:
            known = matched[sources[0]].get(entry.span, ())
            matched[sources[0]][entry.span] = tuple(dict.fromkeys(known + entry.captions))
    skipped += missing.values()
    return matched


def _readings(path: str, folder: str) -> Iterator[tuple[str, str | None]]:
    """The files that a path in a table may mean, best first, each with the absolute folder that it drops, if any."""
    if re.match("/|[A-Za-z]:/", path):  # perhaps written on another machine, so only its end can be trusted
        parts = posixpath.normpath(path).split("/")
        for cut in range(1, len(parts)):
            yield posixpath.join(folder, *parts[cut:]), "/".join(parts[:cut]).casefold()
    else:
        for base in (folder, posixpath.join(folder, "videos")):
            yield posixpath.normpath(posixpath.join(base, path)), None
