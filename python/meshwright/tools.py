"""Runs the executables that are installed in the package's bin/ directory."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from meshwright.errors import InputError, RunError

_BINARY_DIRECTORY = Path(__file__).parent / "bin"


def main() -> NoReturn:
    """Replaces this process with the executable that is named like the entry-point script."""
    # Python ignores SIGPIPE, and the executable would inherit that disposition.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(get_executable_path(Path(sys.argv[0]).name), sys.argv)


def get_executable_path(executable: str = "meshwright") -> Path:
    return _BINARY_DIRECTORY / executable


def run_command(*arguments: str, directory: Path, executable: str = "meshwright") -> str:
    """Runs `executable` in `directory`, and returns its standard output. Raises its standard error if it fails."""
    command = [str(get_executable_path(executable)), *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode != 0:
        error_type = InputError if process.returncode == 2 else RunError
        raise error_type(process.stderr.strip() or f"{executable} exited with status {process.returncode}")
    return process.stdout
