import hashlib
import os
from pathlib import Path

import pytest
from helpers import copy_source

from support import jobs


def test_source_hash_covers_only_imported_code(monkeypatch):
    copy_source("fork")
    monkeypatch.setattr(jobs, "PROJECT_ROOT", Path("fork"))

    def compute_hashes():
        return [jobs.hash_source.__wrapped__(name) for name in ("probe", "support.files")]

    def append_line(path, line):
        """Return whether each hash changes."""
        before = compute_hashes()
        with open(Path("fork", path), "a") as file:
            print(line, file=file)
        return [old != new for old, new in zip(before, compute_hashes(), strict=True)]

    assert append_line("scratch.py", "x = 1") == [False, False]
    assert append_line("figures/style.py", "x = 1") == [False, False]
    assert append_line("model.py", "\n# a comment") == [False, False]
    assert append_line("model.py", "lazy import scratch") == [True, False]
    assert append_line("scratch.py", "x = 2") == [True, False]
    assert append_line("support/cli.py", "x = 1") == [True, True]


def test_source_hash_is_a_function_of_the_text_alone(monkeypatch):
    """So it is the same in every Python version, unlike a hash of the AST or the bytecode."""
    Path("script.py").write_bytes(b"x = '#'  # a comment\r\n\r\nif x:\r\n    print(f'{x}')\r\n")
    monkeypatch.setattr(jobs, "PROJECT_ROOT", Path.cwd())
    text = "x = '#'\nif x:\n    print(f'{x}')"
    expected = hashlib.sha256(repr((text,)).encode()).hexdigest()[:12]
    assert jobs.hash_source.__wrapped__("script") == expected


@pytest.mark.workers
def test_workers_report_each_jobs_error(tmp_path):
    paths = [tmp_path / "a", tmp_path / "missing" / "b", tmp_path / "c"]
    errors = dict(jobs.run_in_workers(os.mkdir, paths, worker_count=2))
    assert [errors[path].partition(":")[0] for path in paths] == ["", "FileNotFoundError", ""]
    assert paths[0].is_dir() and paths[2].is_dir()
