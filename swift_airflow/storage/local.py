"""The storage backend for the local disk."""

import fcntl
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from swift_airflow.exceptions import FileChangedError, InputError, StorageError
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import FileEntry

_TEMPORARY_NAME = ".swift-airflow-{}.tmp"
_LOCK_NAME = ".lock"
_COPY_BUFFER_BYTES = 4 << 20


class LocalBackend:
    """Files at absolute paths. A file's version is its modification time in nanoseconds."""

    def list_files(self, prefix: str, page_size: int = 1000) -> Iterator[FileEntry]:
        """Yield each file whose path begins with `prefix`, recursively and in arbitrary order.

        :param prefix: Can end in the middle of a name.
        :param page_size: The number of keys in each S3 request; unused here.
        """
        directory, _, name_prefix = prefix.rpartition("/")
        with _translate_os_errors(prefix), suppress(FileNotFoundError, NotADirectoryError):
            for child in list(os.scandir(directory or "/")):
                if not child.name.startswith(name_prefix):
                    continue
                if child.is_dir():
                    yield from self.list_files(child.path + "/")
                elif entry := self.stat_file(child.path):
                    yield entry
                elif child.is_symlink():
                    yield FileEntry(child.path, 1, "broken link")  # Opening it raises the error.

    def stat_file(self, path: str) -> FileEntry | None:
        """Return the file's size and version, or None if it does not exist."""
        with _translate_os_errors(path):
            if not os.path.isfile(path):
                return None
            status = os.stat(path)
        return FileEntry(path, status.st_size, str(status.st_mtime_ns), status.st_mtime)

    def is_empty_directory(self, path: str) -> bool:
        """Return whether a path whose listing is empty exists as a directory."""
        return os.path.isdir(path)

    def read(self, path: str, byte_slice: slice = slice(None)) -> bytes | None:  # noqa: B008
        """Return the file's bytes, or None if it does not exist.

        :param byte_slice: `slice(n)` for the first n bytes, or `slice(-n, None)` for the last n.
        """
        ignore_missing = suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError)
        with _translate_os_errors(path), ignore_missing, open(path, "rb") as file:
            start, stop, _ = byte_slice.indices(os.fstat(file.fileno()).st_size)
            file.seek(start)
            return file.read(stop - start)
        return None

    def open(self, entry: FileEntry) -> pa.NativeFile:
        """Open exactly the listed version of a file, or raise FileChangedError.

        Use the file as a context manager: its exit detects a concurrent in-place write.

        :param entry: With an empty `version`, any file at its path is accepted, because a table's
            log can list a wrong size. The file must not change while it is open.
        """
        with _translate_os_errors(entry.path):
            try:
                file = VersionedFile(entry.path)
            except FileNotFoundError as error:
                message = f"{entry.path} is missing, or was deleted after it was listed."
                raise FileChangedError(message) from error
            if not entry.version:
                status = os.fstat(file.fileno())
                entry = replace(entry, size=status.st_size, version=str(status.st_mtime_ns))
            file.entry = entry
            file.validate_version()
        return file

    def write_atomic(self, path: str, content: IO[bytes]) -> None:
        """Create or replace a file atomically, and create its parent directories.

        :param content: Read from its current position.
        """
        with _translate_os_errors(path), _write_temporary_file(Path(path), content) as temporary:
            temporary.replace(path)

    def create_if_absent(self, path: str, content: bytes) -> bool:
        """Write a small file unless it exists, and return whether this call created it."""
        stream = io.BytesIO(content)
        with _translate_os_errors(path), _write_temporary_file(Path(path), stream) as temporary:
            try:
                os.link(temporary, path)
            except FileExistsError:
                return False
            except OSError:
                # Network mounts and mounted buckets lack hard links. Only there can writers race.
                if os.path.exists(path):
                    return False
                temporary.replace(path)
        return True

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        """Return the file's bytes and version for `compare_and_swap`, or None if it is absent."""
        content = self.read(path)
        # Two writes can have one modification time, so this version is a digest.
        return None if content is None else (content, compute_digest(content))

    def compare_and_swap(self, path: str, content: bytes, expected_version: str | None) -> bool:
        """Replace a file if it has `expected_version`, and return whether it had.

        :param expected_version: From `read_versioned`. With None, the file must not exist.
        :return: False also if it is unknown whether the file was replaced, so an update must be
            idempotent.
        """
        target = Path(path)
        with _translate_os_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with _lock_directory(target.parent):
                _, version = self.read_versioned(path) or (None, None)
                if version == expected_version:
                    self.write_atomic(path, io.BytesIO(content))
        return version == expected_version

    def delete(self, path: str) -> None:
        """Delete the file if it exists."""
        with _translate_os_errors(path):
            Path(path).unlink(missing_ok=True)


class VersionedFile(pa.OSFile):
    """An open local file whose size and version must match those of `entry`."""

    entry: FileEntry

    def validate_version(self) -> None:
        # Stat the descriptor, not the path: an open file keeps its bytes if a rename replaces it.
        status = os.fstat(self.fileno())
        if status.st_size != self.entry.size or str(status.st_mtime_ns) != self.entry.version:
            raise FileChangedError(f"{self.entry.path} changed while it was being read.")

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # Arrow's threads may still be reading ahead, so the last reference closes the file.
        is_interrupted = error is not None and not isinstance(error, Exception)
        if not is_interrupted and not self.closed:
            self.validate_version()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the kernel releases if the process is killed."""
    # NFS locks only a file that is open for writing. Mode "w" also keeps it from expiring.
    with (directory / _LOCK_NAME).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def _write_temporary_file(target: Path, content: IO[bytes]) -> Iterator[Path]:
    """Yield a complete, synced copy of `content`, as a hidden sibling of `target`."""
    temporary = target.with_name(_TEMPORARY_NAME.format(uuid.uuid4().hex))
    target.parent.mkdir(parents=True, exist_ok=True)
    _delete_orphaned_files(target.parent)
    try:
        with temporary.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            shutil.copyfileobj(content, file, _COPY_BUFFER_BYTES)
            file.flush()
            os.fsync(file.fileno())
            yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _delete_orphaned_files(directory: Path) -> None:
    """Delete killed writers' temporary files. A live writer locks its file before writing to it."""
    for temporary in directory.glob(_TEMPORARY_NAME.format("?" * 32)):
        with suppress(OSError), temporary.open("rb") as file:
            if temporary.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                temporary.unlink()


@contextmanager
def _translate_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(
            f"Cannot write {path}: it is a directory, or one of its parents is a file.",
            code="path_conflict",
        ) from error
    except OSError as error:
        raise StorageError(f"Cannot access {path}: {error.strerror or error}") from error
