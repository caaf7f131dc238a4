"""Runs all tests that need a GPU. Requires the built executables and pytest, but no compiler or CMake."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest, as in -n 8.")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the directory with bin/, lib/ and python/")
    arguments, pytest_arguments = parser.parse_known_args()
    build = arguments.build.resolve()
    # Fail early without a GPU, because runtime-tests would skip its CUDA cases and succeed.
    subprocess.run(["nvidia-smi", "-L"], check=True)
    environment = os.environ | {"MESHWRIGHT_BIN": str(build / "bin"), "PYTHONPATH": str(build / "python")}
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--device", "cuda", "-m", "gpu"]
    # This module has no GPU tests, and importing it requires the test dependencies of PyTorch.
    pytest.append("--ignore=test/python/test_opinfo.py")
    commands = {"runtime": [str(build / "bin/runtime-tests"), "[cuda]"]}
    commands |= {suite: [*pytest, f"test/{suite}", *pytest_arguments] for suite in ["python", "robustness", "e2e"]}
    failed_suites = [
        suite for suite, command in commands.items() if subprocess.run(command, cwd=ROOT, env=environment).returncode
    ]
    print(f"GPU tests: failed {', '.join(failed_suites)}" if failed_suites else "GPU tests: passed")
    return 1 if failed_suites else 0


if __name__ == "__main__":
    sys.exit(main())
