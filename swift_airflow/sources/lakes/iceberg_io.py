"""Let pyiceberg read through this package's storage backends."""

import io
from collections.abc import Callable

from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.typedef import Properties

from swift_airflow.exceptions import FileChangedError
from swift_airflow.sources.lakes.discovery import resolve_log_path
from swift_airflow.storage.filesystem import FileSystem

FILESYSTEM_PROPERTY = "swift-airflow.filesystem"


class ReadOnlyFileIO(FileIO):
    """A FileIO over the `FileSystem` in its properties, which is how a catalog passes it on.

    :param resolve_path: Converts a location in the table's metadata to a normalized path.
    """

    def __init__(
        self, properties: Properties, resolve_path: Callable[[str], str] | None = None
    ) -> None:
        super().__init__(properties)
        self._resolve_path = resolve_path or (lambda location: resolve_log_path("", location))

    def new_input(self, location: str) -> InputFile:
        path = self._resolve_path(location)
        filesystem: FileSystem = self.properties[FILESYSTEM_PROPERTY]
        content = filesystem.get_backend(path).read(path)
        if content is None:
            raise FileChangedError(f"{path} does not exist, or was deleted during the read.")
        return _InMemoryInputFile(path, content)

    def new_output(self, location: str) -> OutputFile:
        raise io.UnsupportedOperation("write")

    def delete(self, location: str | InputFile | OutputFile) -> None:
        raise io.UnsupportedOperation("delete")


class _InMemoryInputFile(InputFile):
    def __init__(self, location: str, content: bytes) -> None:
        super().__init__(location)
        self._content = content

    def __len__(self) -> int:
        return len(self._content)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self._content)
