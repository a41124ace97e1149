"""Read files on a disk or in an object store, through the Multi-Storage Client that Energon uses."""

import logging
import posixpath
from pathlib import Path

import multistorageclient as msc

from dfm.errors import UserError

logging.getLogger("multistorageclient.retry").setLevel(logging.CRITICAL)  # it logs each error that it then raises


def locate(path: str | Path, base: str = ".") -> str:
    """A URL as it is, and any other path made absolute from the folder or URL `base`."""
    path = str(path)
    if "://" in path:
        return path.rstrip("/")
    if "://" in base and not path.startswith("/"):
        scheme, folder = base.split("://", 1)
        return f"{scheme}://{posixpath.normpath(posixpath.join(folder, path))}"
    return str(Path(base, Path(path).expanduser()).resolve())


def read(location: str, offset: int = 0, size: int | None = None) -> bytes:
    """A whole file, or `size` bytes of it in one request. Only a missing file raises other than `UserError`."""
    try:
        client, path = msc.resolve_storage_client(location)
        return bytes(client.read(path, None if size is None else msc.types.Range(offset, size)))
    except FileNotFoundError:
        raise
    except Exception as error:  # each kind of store has errors of its own
        raise UserError(f"cannot read {location} ({one_line(error)}); check the path and your access to it") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
