"""Runs ptxas on the attention kernels, and on the generated kernels of every example and strategy. It needs no GPU."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"


def generate_kernels(strategy: Path) -> set[bytes]:
    """Returns the PTX of each kernel of the model.mlir in the directory of `strategy`."""
    options = f"--lower=strategy={strategy.name} device=cuda"
    command = ["meshwright-opt", "model.mlir", options, "--generate-kernels"]
    module = subprocess.run(command, cwd=strategy.parent, check=True, stdout=subprocess.PIPE).stdout
    escaped = re.findall(rb'\bbytes = "([^"]*\.entry[^"]*)"', module)
    if not escaped:
        sys.exit(f"{strategy}: error: --generate-kernels produced no PTX; expected at least one kernel")
    return {re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), text) for text in escaped}


def assemble_kernel(ptx: bytes, origin: Path) -> bool:
    """Returns whether ptxas accepts `ptx` without warnings, and else prints an error located at `origin`."""
    target = re.findall(rb"\.target (\w+)", ptx)[0].decode()
    with tempfile.NamedTemporaryFile(suffix=".ptx") as file:
        Path(file.name).write_bytes(ptx)
        command = ["ptxas", "--warning-as-error", "-arch", target, file.name, "-o", f"{file.name}.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
        Path(command[-1]).unlink(missing_ok=True)
    # ptxas reports serialized wgmma instructions as information, not as a warning.
    is_accepted = result.returncode == 0 and "Performance Loss" not in result.stderr
    if not is_accepted:
        print(f"{origin}: error: ptxas -arch {target} rejected a kernel:\n{result.stderr}")
    return is_accepted


def main() -> int:
    strategies = sorted(path for path in EXAMPLES.glob("*/*.json") if (path.parent / "model.mlir").exists())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels_by_strategy = zip(strategies, pool.map(generate_kernels, strategies), strict=True)
        origins = {ptx: strategy for strategy, kernels in kernels_by_strategy for ptx in kernels}
        origins |= {path.read_bytes(): path for path in ROOT.glob("build/kernels/*.ptx")}
        passed_count = sum(pool.map(assemble_kernel, origins, origins.values()))
    print(f"ptxas: {passed_count} passed, {len(origins) - passed_count} failed")
    return 0 if passed_count == len(origins) else 1


if __name__ == "__main__":
    sys.exit(main())
