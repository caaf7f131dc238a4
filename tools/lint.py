"""Checks the tree with clang-format, ruff, mypy, clang-tidy and the layer rules. Any warning is an error.

clang-tidy reads the `lint` preset's compile commands and precompiled headers. A passing result is cached until the
file, a header that it includes, its flags or the clang-tidy configuration changes.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lint_layers

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = ROOT / "build-lint"
TIDY_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshwright" / "clang-tidy"
CLANG_TIDY = "clang-tidy-22"


def capture_output(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_linter(command: list[str], files: list[str]) -> bool:
    """Runs `command` on `files`, and returns whether it succeeded."""
    return not files or subprocess.run([*command, *files], cwd=ROOT).returncode == 0


def run_clang_format(files: list[str], fix: bool) -> bool:
    mode = ["-i"] if fix else ["--dry-run", "--Werror"]
    return run_linter(["clang-format-22", *mode], [file for file in files if file.endswith((".cpp", ".h"))])


def run_ruff(files: list[str], fix: bool) -> bool:
    files = [file for file in files if file.endswith(".py")]
    command = [sys.executable, "-m", "ruff", "--quiet"]
    is_formatted = run_linter([*command, "format", *([] if fix else ["--check"])], files)
    return run_linter([*command, "check", *(["--fix"] if fix else [])], files) and is_formatted


def run_mypy(files: list[str], fix: bool) -> bool:
    sources = [file for file in files if file.endswith(".py") and not re.search(r"(^|/)tests?/", file)]
    return run_linter([sys.executable, "-m", "mypy", "--config-file", "mypy.ini"], sources)


def check_layers(files: list[str], fix: bool) -> bool:
    violations = lint_layers.find_violations(ROOT, files)
    for violation in violations:
        print(violation)
    return not violations


@functools.cache
def list_included_headers(file: Path) -> list[Path]:
    """Returns the project headers that `file` includes directly. System headers change only with the toolchain."""
    names = re.findall(r'(?m)^#include "(.+)"', file.read_text())
    return [base / name for name in names for base in (ROOT, BUILD_DIRECTORY / "generated") if (base / name).exists()]


def compute_cache_key(file: Path, settings: str) -> str:
    dependencies = [file]
    for source in dependencies:
        dependencies += [
            header for header in dict.fromkeys(list_included_headers(source)) if header not in dependencies
        ]
    content = "\0".join([settings, *(source.read_text() for source in dependencies)])
    return hashlib.sha256(content.replace(str(ROOT), "").encode()).hexdigest()


def build_headers() -> None:
    """Builds the generated headers, the precompiled headers and the embedded PTX, and no object file."""
    capture_output("cmake", "--preset", "lint", f"-DMESHWRIGHT_PYTHON={sys.executable}")
    targets = capture_output("ninja", "-C", str(BUILD_DIRECTORY), "-t", "targets", "all")
    capture_output("ninja", "-C", str(BUILD_DIRECTORY), *re.findall(r"(?m)^([^/].*\.(?:pch|ptx|inc)):", targets))


def run_clang_tidy(files: list[str], fix: bool) -> bool:
    build_headers()
    settings = capture_output(CLANG_TIDY, "--version").partition("\n")[0] + (ROOT / ".clang-tidy").read_text()
    entries = json.loads((BUILD_DIRECTORY / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    sources = [ROOT / file for file in files if file.endswith(".cpp")]
    # clang-tidy spends most of its time in library headers, which a unity file includes once for a whole directory.
    units = {source: unit for unit in commands for source in [unit, *list_included_headers(unit)]}
    if unbuilt_sources := [str(source.relative_to(ROOT)) for source in sources if source not in units]:
        print("clang-tidy skips these files, which have no compile command:", *unbuilt_sources)
    TIDY_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)

    def check_source(source: Path) -> bool:
        stamp_file = TIDY_CACHE_DIRECTORY / compute_cache_key(source, settings + commands[source])
        if stamp_file.exists():
            return True
        command = [CLANG_TIDY, "--quiet", "-p", str(BUILD_DIRECTORY), *(["--fix"] if fix else []), str(source)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode == 0:
            stamp_file.touch()
        else:
            print(result.stdout, end="", flush=True)
        return result.returncode == 0

    # Concurrent fixes to the same header would conflict.
    with ThreadPoolExecutor(1 if fix else len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check_source, dict.fromkeys(units[source] for source in sources if source in units)))
    return all(results)


LINTERS = {
    "layers": check_layers,
    "clang-format": run_clang_format,
    "ruff": run_ruff,
    "mypy": run_mypy,
    "clang-tidy": run_clang_tidy,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selectors", nargs="*", metavar="LINTER|PATH", help="what to run and check (default: all)")
    parser.add_argument("--fix", action="store_true", help="apply the linters' automatic fixes")
    arguments = parser.parse_args()
    selected_linters = [selector for selector in arguments.selectors if selector in LINTERS] or list(LINTERS)
    paths = [selector for selector in arguments.selectors if selector not in LINTERS]
    listed_files = capture_output(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths
    ).splitlines()
    files = [file for file in listed_files if (ROOT / file).exists()]
    if not files:
        parser.error(f"no files match {' or '.join(paths)}; expected a path or one of {', '.join(LINTERS)}")
    failed_linters = [name for name in selected_linters if not LINTERS[name](files, arguments.fix)]
    print(
        f"lint: failed {', '.join(failed_linters)}" if failed_linters else f"lint: passed {', '.join(selected_linters)}"
    )
    return 1 if failed_linters else 0


if __name__ == "__main__":
    sys.exit(main())
