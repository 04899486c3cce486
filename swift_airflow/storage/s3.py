"""The storage backend for S3. It uses one boto3 client, so each setting covers every request."""

from collections.abc import Callable, Iterator
from copy import replace
from functools import partial
from typing import IO

from botocore.exceptions import ClientError

from swift_airflow.exceptions import FileChangedError, StorageError
from swift_airflow.storage.paths import SMALL_FILE_BYTES, FileEntry
from swift_airflow.storage.range_reader import RangedFile
from swift_airflow.storage.s3_client import (
    CONFLICT_CODE,
    S3Connection,
    S3RequestSender,
    S3Response,
    get_error_code,
    translate_s3_errors,
)

_NOT_FOUND_CODES = ("404", "NoSuchKey", "NotFound")
_PRECONDITION_CODES = ("412", "PreconditionFailed")
_CHUNK_BYTES = 1 << 20
_FOOTER_BYTES = 256 << 10  # Holds the footer of most Parquet files.
_EXPRESS_SUFFIXES = ("--x-s3", "--xa-s3")  # A directory bucket, and its access point.


class S3Backend:
    """Objects at s3:// paths, with the methods of `LocalBackend`. A version is an ETag."""

    def __init__(self, connect: Callable[[], S3Connection]) -> None:
        with translate_s3_errors("S3"):
            self._sender = S3RequestSender(connect)

    def list_files(self, prefix: str, page_size: int = 1000) -> Iterator[FileEntry]:
        bucket, key_prefix = _split_path(prefix)
        directory, slash, name_prefix = key_prefix.rpartition("/")
        if not (name_prefix and bucket.endswith(_EXPRESS_SUFFIXES)):
            for page in self._iter_pages(prefix, Prefix=key_prefix, MaxKeys=page_size):
                yield from _iter_entries(page, bucket, key_prefix)
            return
        # S3 Express accepts only prefixes that end in a slash.
        for page in self._iter_pages(prefix, Prefix=directory + slash, Delimiter="/"):
            yield from _iter_entries(page, bucket, key_prefix)
            for child in page.get("CommonPrefixes", []):
                if child["Prefix"].startswith(key_prefix):
                    yield from self.list_files(f"s3://{bucket}/{child['Prefix']}", page_size)

    def stat_file(self, path: str) -> FileEntry | None:
        bucket, key = _split_path(path)
        if bucket.endswith(_EXPRESS_SUFFIXES):
            return self._head_object(path) if key else None
        # A key sorts before all keys that it prefixes. Unlike HEAD, a listing has an error body.
        page = next(self._iter_pages(path, Prefix=key, MaxKeys=1))
        first = next(_iter_entries(page, bucket, key), None)
        return first if first and first.path == path else None

    def is_empty_directory(self, path: str) -> bool:
        return False  # S3 has no directories.

    def read(self, path: str, byte_slice: slice = slice(None)) -> bytes | None:  # noqa: B008
        bucket, key = _split_path(path)
        request = {"Bucket": bucket, "Key": key}
        if byte_slice.start:
            request["Range"] = f"bytes={byte_slice.start}"
        elif byte_slice.stop:
            request["Range"] = f"bytes=0-{byte_slice.stop - 1}"
        with translate_s3_errors(path):
            try:
                return self._sender.download(lambda response: response["Body"].read(), **request)
            except ClientError as error:
                if get_error_code(error) in _NOT_FOUND_CODES:
                    return None
                if get_error_code(error) == "InvalidRange":  # The object is empty.
                    return b""
                raise

    def open(self, entry: FileEntry) -> RangedFile:
        pinned = _PinnedObject(self._sender, entry)
        return RangedFile.from_fetcher(pinned.entry.size, pinned.fetch_range)

    def write_atomic(self, path: str, content: IO[bytes]) -> None:
        bucket, key = _split_path(path)
        with translate_s3_errors(path):
            self._sender.upload(bucket, key, content)

    def create_if_absent(self, path: str, content: bytes) -> bool:
        bucket, key = _split_path(path)
        request = {"Bucket": bucket, "Key": key, "Body": content, "IfNoneMatch": "*"}
        with translate_s3_errors(path):
            try:
                self._sender.send("put_object", **request)
            except ClientError as error:
                if get_error_code(error) not in _PRECONDITION_CODES:
                    raise
                # If a response was lost, the existing object can be this call's first attempt.
                was_retried = error.response["ResponseMetadata"].get("RetryAttempts", 0) > 0
                return was_retried and self.read(path) == content
        return True

    def read_versioned(self, path: str) -> tuple[bytes, str] | None:
        bucket, key = _split_path(path)
        with translate_s3_errors(path):
            try:
                return self._sender.download(
                    lambda response: (response["Body"].read(), response["ETag"]),
                    Bucket=bucket,
                    Key=key,
                )
            except ClientError as error:
                if get_error_code(error) in _NOT_FOUND_CODES:
                    return None
                raise

    def compare_and_swap(self, path: str, content: bytes, expected_version: str | None) -> bool:
        bucket, key = _split_path(path)
        condition = {"IfMatch": expected_version} if expected_version else {"IfNoneMatch": "*"}
        with translate_s3_errors(path):
            try:
                self._sender.send("put_object", Bucket=bucket, Key=key, Body=content, **condition)
            except ClientError as error:
                conflict_codes = (*_PRECONDITION_CODES, *_NOT_FOUND_CODES, CONFLICT_CODE)
                if get_error_code(error) in conflict_codes:
                    return False
                raise
        return True

    def delete(self, path: str) -> None:
        bucket, key = _split_path(path)
        with translate_s3_errors(path):
            self._sender.send("delete_object", Bucket=bucket, Key=key)

    def _iter_pages(self, path: str, **request: object) -> Iterator[S3Response]:
        bucket, _ = _split_path(path)
        while True:
            with translate_s3_errors(path):
                page = self._sender.send("list_objects_v2", Bucket=bucket, **request)
            yield page
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _head_object(self, path: str) -> FileEntry | None:
        bucket, key = _split_path(path)
        with translate_s3_errors(path):
            try:
                response = self._sender.send("head_object", Bucket=bucket, Key=key)
            except ClientError as error:
                if get_error_code(error) in _NOT_FOUND_CODES:
                    return None
                raise
        modified_time = response["LastModified"].timestamp()
        return FileEntry(path, response["ContentLength"], response["ETag"], modified_time)


class _PinnedObject:
    """One version of an object.

    A table's log lists no ETag, and can list a wrong size. So a request for the object's end, which
    a Parquet reader needs first, determines both.
    """

    def __init__(self, sender: S3RequestSender, entry: FileEntry) -> None:
        self._sender = sender
        self.entry = entry
        self._tail = b""
        if not entry.version:
            byte_count = SMALL_FILE_BYTES if entry.size <= SMALL_FILE_BYTES else _FOOTER_BYTES
            self._download(self._read_tail, Range=f"bytes=-{byte_count}")

    def fetch_range(self, start: int, target: memoryview) -> None:
        tail_offset = start - (self.entry.size - len(self._tail))
        if tail_offset >= 0:
            target[:] = memoryview(self._tail)[tail_offset : tail_offset + len(target)]
            return
        byte_range = f"bytes={start}-{start + len(target) - 1}"
        read_body = partial(self._read_body, target)
        self._download(read_body, Range=byte_range, IfMatch=self.entry.version)

    def _download(self, read_body: Callable[[S3Response], None], **request: str) -> None:
        bucket, key = _split_path(self.entry.path)
        with translate_s3_errors(self.entry.path):
            try:
                self._sender.download(read_body, Bucket=bucket, Key=key, **request)
            except ClientError as error:
                changed_codes = (*_PRECONDITION_CODES, *_NOT_FOUND_CODES, "InvalidRange")
                if get_error_code(error) in changed_codes:
                    raise self._build_changed_error() from error
                raise

    def _read_tail(self, response: S3Response) -> None:
        self._tail = response["Body"].read()
        self.entry = replace(self.entry, size=_get_object_size(response), version=response["ETag"])

    def _read_body(self, target: memoryview, response: S3Response) -> None:
        if not self._matches_version(response):
            raise self._build_changed_error()
        if response["ContentLength"] != len(target):
            raise StorageError(
                f"Cannot read {self.entry.path}: the server sent {response['ContentLength']:,} "
                f"bytes for a range of {len(target):,}."
            )
        offset = 0
        for chunk in response["Body"].iter_chunks(_CHUNK_BYTES):  # Raises on a truncated body.
            target[offset : offset + len(chunk)] = chunk
            offset += len(chunk)

    def _matches_version(self, response: S3Response) -> bool:
        """Compare the size and ETag, because some S3-compatible servers ignore If-Match."""
        has_etag = response["ETag"].strip('"') == self.entry.version.strip('"')
        return has_etag and _get_object_size(response) == self.entry.size

    def _build_changed_error(self) -> FileChangedError:
        return FileChangedError(f"{self.entry.path} changed while it was being read.")


def _get_object_size(response: S3Response) -> int:
    _, _, total_size = response.get("ContentRange", "").rpartition("/")
    return int(total_size or response["ContentLength"])


def _iter_entries(page: S3Response, bucket: str, key_prefix: str) -> Iterator[FileEntry]:
    for item in page.get("Contents", []):
        if item["Key"].startswith(key_prefix):
            path = f"s3://{bucket}/{item['Key']}"
            yield FileEntry(path, item["Size"], item["ETag"], item["LastModified"].timestamp())


def _split_path(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key
