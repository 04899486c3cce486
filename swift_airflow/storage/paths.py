"""Operations on local and s3:// paths: normalization, globs and Hive partitions."""

import glob
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote

from swift_airflow.exceptions import InputError

PathLike = str | os.PathLike[str]

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
CATALOG_PREFIX = "iceberg://"
SMALL_FILE_BYTES = 8 << 20  # A file up to this size is fetched in one request.

# An S3 key can contain "//". `glob.translate` matches no wildcard with that empty segment, so it
# is replaced by a NUL character in both the pattern and the path.
_EMPTY_SEGMENT = re.compile(r"(?<=/)(?=/)")


@dataclass(frozen=True)
class FileEntry:
    """A file's metadata at the time of its listing.

    :param path: The normalized path.
    :param size: In bytes.
    :param version: Changes with the content. Empty for the immutable files of a lake table.
    :param modified_time: A Unix timestamp, or 0 if unknown.
    """

    path: str
    size: int
    version: str
    modified_time: float = field(default=0.0, compare=False)


def normalize_path(path: PathLike) -> str:
    """Convert a user's path to an s3://, iceberg:// or absolute path without a trailing slash."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path).strip():
        raise InputError(f"Expected a non-empty path; got {path!r:.80}.", code="invalid_path")
    text = os.fspath(path)
    scheme, separator, location = text.partition("://")
    if not separator or scheme == "file":
        return os.path.abspath(os.path.expanduser(location or text))
    # These messages omit the path, which can contain a secret.
    if scheme.lower() == "iceberg":
        if not re.match(r"[\w.-]+/[^/=]+\.[^/=]+(/|$)", location):
            raise InputError(
                "A catalog path must have the form iceberg://<catalog>/<namespace>.<table>, with "
                "any <column>=<value> after it.",
                code="invalid_path",
            )
        return CATALOG_PREFIX + location.rstrip("/")
    if scheme.lower() not in ("s3", "s3a"):
        raise InputError(
            f"A path must be local or begin with s3:// or iceberg://; got {scheme[:10]}://.",
            code="invalid_path",
        )
    if "@" in location.partition("/")[0] or re.match(r"[^/]*:.*@", location):
        raise InputError(
            "An S3 path must not contain credentials. Set them in the connection.",
            code="invalid_path",
        )
    return "s3://" + location.rstrip("/")


def is_remote(path: str) -> bool:
    """Return whether a normalized path is in S3."""
    return path.startswith("s3://")


def is_catalog_path(path: str) -> bool:
    """Return whether a normalized path names a table in an Iceberg catalog."""
    return path.startswith(CATALOG_PREFIX)


def resolve_symlinks(path: str) -> str:
    return path if is_remote(path) or is_catalog_path(path) else os.path.realpath(path)


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_parent_directory(path: str) -> str:
    """Return the path without its last segment, and without a trailing slash."""
    return path.rpartition("/")[0]


def list_parent_directories(path: str) -> list[str]:
    """List the ancestors, nearest first, up to the bucket or a top-level local directory."""
    directories = []
    while (path := get_parent_directory(path)) not in ("", "s3:/"):
        directories.append(path)
    return directories


def is_under_root(path: str, root: str) -> bool:
    """Return whether an untrusted `path` is valid, and inside `root` once links are resolved."""
    try:
        path = resolve_symlinks(normalize_path(path))
    except InputError:
        return False
    return is_within(path, resolve_symlinks(normalize_path(root))) and ".." not in path.split("/")


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or one of its descendants."""
    return (path + "/").startswith(directory.rstrip("/") + "/")


def get_glob_prefix(pattern: str) -> str:
    """Return the part of a glob before its first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


def matches_glob(pattern: str, path: str) -> bool:
    """Return whether a glob matches the path or an ancestor. `**` matches any number of levels."""
    return _matches_whole_path(f"{pattern}/**", f"{path}/")


def get_remaining_glob_parts(pattern: str, directory: str) -> list[str] | None:
    """Return the segments of a glob that remain to be matched inside a directory.

    :return: An empty list if it matches the whole directory; None if it matches nothing there.
    """
    if matches_glob(pattern, directory):
        return []
    parts = pattern.split("/")
    for index in reversed(range(1, len(parts))):
        if _matches_whole_path("/".join(parts[:index]) + "/", f"{directory}/"):
            return parts[index:]
    return None


def is_hidden(path: str, prefix: str) -> bool:
    """Return whether a segment of `path` after `prefix` begins with "_" or ".".

    :param prefix: The start of `path`, up to a slash.
    """
    names = path[len(prefix) :].split("/")
    # A partition key can begin with an underscore.
    return any(name.startswith((".", "_")) and "=" not in name for name in names)


def parse_hive_partitions(path: str) -> dict[str, str | None]:
    """Parse the key=value directories of a file's path."""
    pairs = [name.split("=", 1) for name in path.split("/")[:-1] if "=" in name]
    return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, value in pairs}


def strip_hive_partitions(directory: str) -> str:
    """Remove the trailing key=value segments of a directory's path."""
    while "=" in get_basename(directory):
        directory = get_parent_directory(directory)
    return directory


def _matches_whole_path(pattern: str, path: str) -> bool:
    return bool(_compile_glob(pattern).match(_EMPTY_SEGMENT.sub("\0", path)))


@lru_cache
def _compile_glob(pattern: str) -> re.Pattern[str]:
    pattern = _EMPTY_SEGMENT.sub("\0", pattern)
    return re.compile(glob.translate(pattern, recursive=True, include_hidden=True, seps="/"))
