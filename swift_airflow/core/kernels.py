"""Decorators that compile numba kernels, and a checksummed disk cache for their machine code.

The cache replaces the dispatcher's private `_cache`, because `cache=True` is unsafe, and its only
public extension point, the process-wide cache locator, selects just a directory and a source hash:

- It hashes only the kernel's own file, although the machine code includes each called kernel and
  each constant.
- It raises an error on a truncated file or a full disk, and executes corrupt machine code.
- Two processes that compile different signatures can write both to the same numbered file.
- Before loading, it imports all of the compiler, including SciPy.
"""

import hashlib
import importlib.util
import inspect
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast, override

import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.runtime import rtsys
from numba.extending import register_jitable

# Fused multiply-add is the only fast-math flag: NaN and infinity must keep their semantics.
_COMPILE_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}

_CHECKSUM_BYTES = 32
_CONSTANT_TYPES = (int, float, str, bytes, tuple, np.generic, np.ndarray)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache the machine code on disk.

    Kernels release the GIL instead of using OpenMP, which breaks across a fork. Kernels on the
    daily path take their buffers as arguments, because allocating code is slow to compile.
    Arguments must be arrays, scalars or plain tuples: the cache key omits a class's fields.
    """
    options: dict[str, Any] = {**_COMPILE_OPTIONS, "no_cfunc_wrapper": True}  # No C caller exists.
    dispatcher: Any = numba.njit(**options)(function)
    # A read-only container has no writable cache directory, and the source file may be absent.
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def inline_kernel(function: Callable[..., Any]) -> Any:
    """Inline `function` into the kernels that call it, which saves calls and reference counting.

    A call from Python runs the uncompiled function.
    """
    return register_jitable(**_COMPILE_OPTIONS, forceinline=True)(function)


def as_read_only(values: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, as Arrow does, so that a kernel has one signature."""
    view = np.ascontiguousarray(values).view()
    view.flags.writeable = False
    return view


class _KernelCache(caching.FunctionCache):
    """The cache of one kernel, in the directory that numba selects."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        files = _ChecksummedFiles(function, Path(self.cache_path))
        self._cache_file = cast(caching.IndexDataCacheFile, files)

    @override
    def load_overload(self, signature: object, target_context: Any) -> object:
        rtsys.initialize(target_context)  # Machine code needs only the runtime, not the compiler.
        return self._load_overload(signature, target_context)

    @override
    def save_overload(self, signature: object, data: object) -> None:
        with suppress(OSError):  # On a full or read-only disk, the next process compiles again.
            super().save_overload(signature, data)


class _ChecksummedFiles:
    """One file per key (argument types, CPU, bytecode), with no index for processes to race on."""

    def __init__(self, function: Callable[..., Any], directory: Path) -> None:
        self._function = function
        self._directory = directory
        # Hash at import, so that an upgrade under a running process cannot mislabel stale code.
        _hash_source_file(function)

    def load(self, key: object) -> object:
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == self._compute_checksum(payload) else None

    def save(self, key: object, data: object) -> None:
        payload = serialize.dumps(data)
        temporary_path = self._directory / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(self._get_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: object) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        name = f"{self._function.__module__}.{self._function.__name__}"
        return self._directory / f"{name}.{digest}.nbc"

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._dependency_hash + payload).digest()

    @cached_property
    def _dependency_hash(self) -> bytes:
        """Computed on first use, when all globals that the kernel reads are defined."""
        versions = (numba.__version__, np.__version__, importlib.util.MAGIC_NUMBER)
        toolchain = repr((versions, _COMPILE_OPTIONS)).encode()
        dependencies = b"".join(_iter_dependencies(self._function, set()))
        return hashlib.sha256(toolchain + dependencies).digest()


def _hash_source_file(function: Callable[..., Any]) -> bytes:
    """Hash the file that defines `function`, once per import of its module."""
    namespace = function.__globals__
    if "__source_hash__" not in namespace:
        source = Path(inspect.getfile(function)).read_bytes()
        namespace["__source_hash__"] = hashlib.sha256(source).digest()
    return bytes(namespace["__source_hash__"])


def _iter_dependencies(function: Callable[..., Any], visited: set[object]) -> Iterator[bytes]:
    """Yield the source hash and the constants of a kernel, and of all kernels that it calls."""
    visited.add(function)
    yield _hash_source_file(function)
    for value in _list_referenced_values(function):
        if isinstance(value, _CONSTANT_TYPES):
            yield value.tobytes() if isinstance(value, np.ndarray) else b""
            yield repr(value).encode()
        elif callable(value) and _is_same_package(getattr(value, "__module__", ""), function):
            callee = inspect.unwrap(value)
            if callee not in visited:
                yield from _iter_dependencies(callee, visited)


def _list_referenced_values(function: Callable[..., Any]) -> list[object]:
    """List the globals, closure variables and module attributes that `function` may read."""
    names = sorted(_collect_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if _is_same_package(module.__name__, function):
            values += [getattr(module, name) for name in names if hasattr(module, name)]
    return values


def _collect_names(code: CodeType) -> set[str]:
    nested = [_collect_names(value) for value in code.co_consts if isinstance(value, CodeType)]
    return set(code.co_names).union(*nested)


def _is_same_package(module_name: str | None, function: Callable[..., Any]) -> bool:
    return str(module_name).partition(".")[0] == function.__module__.partition(".")[0]
