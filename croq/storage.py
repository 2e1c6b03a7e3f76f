"""The one way to save: JSON and safetensors in a zip file, written atomically."""

import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import safetensors.numpy
from numpy.typing import NDArray

from croq.errors import CroqError, excerpt, first_line

Arrays: TypeAlias = dict[str, NDArray[Any]]
StrPath: TypeAlias = str | os.PathLike[str]

_MANIFEST, _ARRAYS, _BULK = "manifest.json", "arrays.safetensors", "bulk.bin"
# We write no compressed members, though a user's tools may repack them.
_MOST_PACKING = 50
# Where a zip file names its first member.
_NAME_OFFSET = 30


def check_destination(path: StrPath, *inputs: StrPath | None) -> None:
    """Refuse, before any long work, a path that cannot or must not be written."""
    target = Path(path)
    if target.is_dir():
        raise CroqError(f"{target} is a folder. Give the name of a file.")
    if not target.parent.is_dir():
        raise CroqError(f"Cannot write {target}: there is no folder {target.parent}. Create it.")
    if not os.access(target.parent, os.W_OK):
        raise CroqError(f"Cannot write {target}: its folder is read-only. Choose another.")
    if any(other and Path(other).resolve() == target.resolve() for other in inputs):
        raise CroqError(f"{target} is also an input, and would be lost. Choose another name.")


def check_archive_destination(path: StrPath, *inputs: StrPath | None) -> None:
    """Only an earlier archive of ours may be replaced, even one that was cut short."""
    check_destination(path, *inputs)
    if not (target := Path(path)).is_file() or target.suffix == ".croq":
        return
    with target.open("rb") as file:
        start = file.read(_NAME_OFFSET + len(_MANIFEST))
    is_ours = start.endswith(_MANIFEST.encode()) or (
        zipfile.is_zipfile(target) and zipfile.Path(target, _ARRAYS).exists()
    )
    if start and not is_ours:
        raise CroqError(
            f"{target} is not a file that croq saved, and would be lost. Choose another name."
        )


def check_page_destination(page: Path | None, *inputs: StrPath | None) -> None:
    if page is not None:
        check_destination(page, *inputs)
        if page.exists() and page.suffix.lower() not in (".html", ".htm"):
            raise CroqError(f"{page} is not a page, and would be lost. Choose another name.")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` only once it is complete and on disk."""
    check_destination(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CroqError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


def save_archive(
    path: StrPath,
    kind: str,
    version: int,
    manifest: Mapping[str, Any],
    arrays: Arrays,
    write_bulk: Callable[[IO[bytes]], None] | None = None,
) -> None:
    """`write_bulk` streams a part that is too large to copy in memory."""
    check_archive_destination(path)
    text = json.dumps({"kind": kind, "format_version": version, **manifest}, indent=1)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same fit gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        archive.writestr(zipfile.ZipInfo(_ARRAYS), safetensors.numpy.save(arrays))
        if write_bulk:
            with archive.open(zipfile.ZipInfo(_BULK), "w", force_zip64=True) as bulk:
                write_bulk(bulk)


def load_archive(path: StrPath, kind: str, version: int) -> tuple[int, dict[str, Any], Arrays]:
    """Return the format version, which is at most `version`, the manifest and the arrays."""
    if not Path(path).is_file():
        raise CroqError(f"There is no file {path}. Check the path, or fit and save one.")
    with reporting_damage(path), zipfile.ZipFile(path) as archive:
        if (
            sum(own.file_size for own in archive.infolist())
            > _MOST_PACKING * Path(path).stat().st_size
        ):
            raise zipfile.BadZipFile("it unpacks to far more than its size")
        manifest = json.loads(archive.read(_MANIFEST))
        if (found := manifest.pop("kind")) != kind:
            raise CroqError(f"{path} holds a {excerpt(found)}, not a {kind!r}. Check the path.")
        if (found := manifest.pop("format_version")) > version:
            raise CroqError(
                f"{path} has format version {found}, from a newer croq; this one reads up to "
                f"{version}. Upgrade croq."
            )
        return found, manifest, safetensors.numpy.load(archive.read(_ARRAYS))


@contextmanager
def open_bulk(path: StrPath) -> Iterator[IO[bytes]]:
    """Yield the streamed part, once its checksum shows that it is safe to parse."""
    with reporting_damage(path), zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        with archive.open(_BULK) as bulk:
            yield bulk


@contextmanager
def reporting_damage(path: StrPath) -> Iterator[None]:
    """Turn whatever a malformed saved file raises into one message."""
    malformed = (ValueError, LookupError, TypeError, AttributeError, EOFError, OSError)
    unreadable = (zipfile.BadZipFile, zlib.error, RuntimeError, safetensors.SafetensorError)
    try:
        yield
    except (CroqError, PermissionError):
        raise
    except (*malformed, *unreadable) as error:
        raise CroqError(
            f"{path} is damaged, or is not a file that croq saved ({first_line(error)}). "
            "Restore it from a copy, or fit again."
        ) from error
