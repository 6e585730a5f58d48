"""Output directories: manifest, lock and atomic writes.

A directory's owner is the command that first wrote to it. Its manifest lists the files that were
written, and no other file is ever replaced or removed. The lock is released when its process ends.
"""

import errno
import itertools
import json
import os
import shutil
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, SoftFileLock, Timeout

from support import migrations, parallel
from support.cli import UserError

RUNS_ROOT = Path("runs")
MANIFEST = ".nanoanalogy.json"
LOCK = ".nanoanalogy.lock"


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the directory's `owner`, its existing `files` and, for a run, its `state`."""
    path = directory / MANIFEST
    manifest = read_json(path) if path.exists() else migrations.infer_manifest(directory)
    return manifest | {"files": [name for name in manifest["files"] if (directory / name).exists()]}


def update_manifest(directory: Path, **entries: Any) -> None:
    manifest = read_manifest(directory) | entries
    write_atomically(directory / MANIFEST, json.dumps(manifest).encode())


def check_output_directory(
    directory: Path, owner: str, outputs: Sequence[str], overwrite_advice: str = ""
) -> None:
    """Raise UserError if the directory has another owner, or if one of outputs would replace a
    user's file. With overwrite_advice, also raise if it already has results of this owner."""
    manifest = read_manifest(directory)
    advice = overwrite_advice if manifest["owner"] == owner else "choose another --out_dir"
    if manifest["files"] and advice:
        raise UserError(f"{directory} already holds results of `{manifest['owner']}`; {advice}")
    for name in outputs:
        if os.path.lexists(directory / name) and name not in manifest["files"]:
            raise UserError(
                f"{directory / name} exists but is not in the manifest; move it or change --out_dir"
            )


def create_run_directory() -> Path:
    RUNS_ROOT.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        directory = RUNS_ROOT / f"{next(numbers):03d}"
        with suppress(FileExistsError):
            directory.mkdir()
            return directory


def acquire_lock(path: Path, blocking: bool = True) -> Any:
    try:
        try:
            return FileLock(path).acquire(blocking=blocking)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Some NFS mounts have no flock, so let a file's existence be the lock.
        return SoftFileLock(path.with_suffix(".soft")).acquire(blocking=blocking)
    except Timeout as error:
        raise UserError(f"another command is writing to {path.parent}; wait for it") from error


@contextmanager
def lock_output_directory(
    name: str | Path, owner: str, outputs: Sequence[str], overwrite_advice: str = ""
) -> Iterator[Path]:
    """Check, create and lock the named directory, or a new one under runs/ if name is empty."""
    directory = Path(name).expanduser() if name else create_run_directory()
    # Check before creating the lock file.
    check_output_directory(directory, owner, outputs, overwrite_advice)
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(directory / LOCK, blocking=False):
        # Another command may have finished since the first check.
        check_output_directory(directory, owner, outputs, overwrite_advice)
        update_manifest(directory, owner=owner)
        yield directory


@contextmanager
def stage_results(directory: Path, **entries: Any) -> Iterator[Path]:
    """Yield an empty directory for files that belong together. Only if the body succeeds, add
    entries to the manifest and move the files into directory, which needs no free space."""
    staging = directory / ".nanoanalogy.staging"
    shutil.rmtree(staging, ignore_errors=True)  # as a killed command left it
    staging.mkdir()
    try:
        yield staging
        names = sorted(os.listdir(staging))
        manifest = read_manifest(directory)
        check_output_directory(directory, manifest["owner"], names)
        update_manifest(directory, files=sorted({*manifest["files"], *names}), **entries)
        for name in names:
            replace_file(staging / name, directory / name)
    finally:
        shutil.rmtree(staging)


@contextmanager
def replace_results(directory: Path) -> Iterator[Path]:
    """Like stage_results, and then remove the earlier results that were not written again."""
    with stage_results(directory) as staging:
        yield staging
        names = os.listdir(staging)
    remove_results(directory, keep=names)


def remove_results(directory: Path, keep: Container[str]) -> None:
    for name in read_manifest(directory)["files"]:
        if name not in keep:
            (directory / name).unlink()
    update_manifest(directory)


@contextmanager
def report_corruption(path: Path) -> Iterator[Path]:
    """Raise UserError if path is missing, or if the body fails to parse it."""
    if not path.is_file():
        raise UserError(f"{path} is missing")
    try:
        yield path
    except UserError, OSError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is corrupt ({type(error).__name__}: {cause})") from error


def write_result(path: Path, content: bytes) -> None:
    """Write a file, and add it to its directory's manifest if there is one."""
    if parallel.get_rank():
        return
    if not (path.parent / MANIFEST).exists():
        return write_atomically(path, content)
    with stage_results(path.parent) as staging:
        write_atomically(staging / path.name, content)


def replace_file(source: Path, destination: Path) -> None:
    for _ in range(50):  # Windows refuses while a viewer or a virus scanner has the file open
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    os.replace(source, destination)


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".nanoanalogy.{path.name.lstrip('.')}.partial")
    try:
        with open(temporary_path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary_path, path)
    except OSError as error:
        raise OSError(f"could not save {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    write_result(path, (json.dumps(content, indent=indent) + "\n").encode())


def build_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Like dict, which json.loads uses by default, but a repeated key is an error."""
    content = {}
    for key, value in items:
        if key in content:
            raise ValueError(f"the key {key!r} occurs twice")
        content[key] = value
    return content


def read_json(path: Path) -> Any:
    """Return the content of a JSON file, or that of each line of a .jsonl file by line number."""
    parse = partial(json.loads, object_pairs_hook=build_object)  # which accepts any BOM
    try:
        if path.suffix.lower() == ".jsonl":
            lines = enumerate(path.read_bytes().splitlines(), 1)
            return {f"{path.stem}_{number}": parse(line) for number, line in lines if line.strip()}
        return parse(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error})") from error


def read_cached_json(path: Path) -> Any:
    """Return the content of a cache file, or None if it is missing or corrupt."""
    with suppress(FileNotFoundError, UserError):
        return read_json(path)
    return None
