"""Starts `meshwright` jobs under each launcher, and monitors their processes and output."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("MESHWRIGHT_BIN", ROOT / "build/bin")).resolve()
EXAMPLES = ROOT / "examples"
#: The timeout of every wait. It is long enough for a heavily loaded machine.
TIMEOUT_SECONDS = 120
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_MCA_pml": "ob1",
}
MPI_SINGLE_HOST_FLAGS = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]


def wait_until(condition, poll_interval_seconds=0.005):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition.__qualname__} was still false after {TIMEOUT_SECONDS} s"
        time.sleep(poll_interval_seconds)
    return result


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_process_status(pid, key):
    """Returns the field `key` of /proc/`pid`/status, or None if the process has exited."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next((line.split()[1] for line in lines if line.startswith(f"{key}:")), None)


def is_alive(pid):
    return read_process_status(pid, "State") not in (None, "Z", "X")


def list_process_tree(pid):
    """Returns `pid` followed by the PIDs of all its descendants."""
    children = []
    with contextlib.suppress(OSError):
        for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, children_file.read_text().split())
    return [pid, *(descendant for child in children for descendant in list_process_tree(child))]


def read_process_rank(pid):
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            name, _, value = entry.partition(b"=")
            if name in (b"RANK", b"OMPI_COMM_WORLD_RANK"):
                return int(value)


def parse_steps(output):
    lines = output.splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith('{"step":') and line.endswith("\n")]


class Job:
    """Background processes that write to one log file.

    `processes` has a (command, environment variables) pair per process. `forks_ranks` is true if `meshwright` starts
    the ranks itself, as child processes.
    """

    def __init__(self, processes, log_path, forks_ranks):
        self.log_path, self.forks_ranks, self.known_pids = log_path, forks_ranks, set()
        with log_path.open("a") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": log_path.parent}
            self.processes = [
                subprocess.Popen(list(map(str, command)), env=os.environ | variables, **options)
                for command, variables in processes
            ]

    def list_processes(self):
        pids = [pid for process in self.processes if process.poll() is None for pid in list_process_tree(process.pid)]
        self.known_pids.update(pids)
        return pids

    def get_rank_pid(self, rank):
        def find_pids():
            if self.forks_ranks:
                return self.list_processes()[1 + rank : 2 + rank]
            return [pid for pid in self.list_processes() if read_process_rank(pid) == rank]

        return wait_until(find_pids)[0]

    def read_output(self):
        return self.log_path.read_text()

    def read_messages(self):
        return "\n".join(line for line in self.read_output().splitlines() if not line.startswith("{"))

    def wait_for_step(self, step):
        def has_reached_step():
            running = any(process.poll() is None for process in self.processes)
            is_printed = f'{{"step": {step},' in self.read_output()
            assert is_printed or running, self.read_messages()
            return is_printed

        wait_until(has_reached_step, 0.02)
        self.list_processes()

    def wait_for_exit(self):
        """Waits until all processes and their known descendants have exited, and returns the exit statuses."""
        statuses = [process.wait(TIMEOUT_SECONDS) for process in self.processes]
        wait_until(lambda: not any(map(is_alive, self.known_pids)))
        self.known_pids.clear()
        return statuses

    def kill_processes(self):
        for pid in {*self.list_processes(), *self.known_pids}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait_for_exit()


class Workspace:
    """A temporary directory with the demo's data, in which tests compile and run programs."""

    def __init__(self, directory, device):
        self.directory, self.device, self.jobs = directory, device, []
        subprocess.run([sys.executable, EXAMPLES / "demo/make_data.py", directory / "sums.safetensors"], check=True)

    def run_command(self, *arguments, expected_status=0, command_prefix=()):
        command = [*command_prefix, BIN / "meshwright", *arguments]
        result = subprocess.run(
            list(map(str, command)), cwd=self.directory, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == expected_status, result.stderr
        return result

    def get_losses(self, *arguments):
        return [step["loss"] for step in parse_steps(self.run_command("run", *arguments, "--json").stdout)]

    def compile_program(self, model, strategy, name):
        (self.directory / f"{name}.json").write_text(json.dumps(strategy))
        self.run_command("compile", EXAMPLES / model, "--strategy", f"{name}.json", "--device", self.device, "-o", name)
        return name

    def compile_demo(self, rank_count, **overrides):
        """Compiles the demo with ZeRO, so that every rank saves a shard. Returns the arguments for `run`."""
        strategy = {
            "meshes": {"world": {"axes": ["dp"], "shape": [rank_count]}},
            "place": [{"match": "pair", "placements": ["shard(0)"]}],
            "optimizer": {"type": "adamw", "lr": 1e-3},
            "zero": {"stage": 2},
            "deterministic": True,
        }
        program = self.compile_program("demo/model.mlir", strategy | overrides, f"demo{rank_count}")
        return [program, "--data", "sums.safetensors", "--shuffle"]

    def start_job(self, launcher, rank_count, *arguments, mpirun=("mpirun", *MPI_SINGLE_HOST_FLAGS)):
        """Starts a job under `launcher`: "none", "mpirun", "torchrun", or "tcp" (unsupervised processes)."""
        command, port = [BIN / "meshwright", *arguments], str(get_free_port())
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", rank_count]
        rendezvous_variables = {
            "WORLD_SIZE": str(rank_count),
            "LOCAL_WORLD_SIZE": str(rank_count),
            "MESHWRIGHT_PORT": port,
        }
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", get_free_port()]
        processes = {
            "none": [(command, {})],
            "mpirun": [([*mpirun, "-n", rank_count, *command], MPI_ENVIRONMENT)],
            "torchrun": [([*torchrun, *command], {"MESHWRIGHT_PORT": port})],
            "tcp": [(command, rendezvous_variables | {"RANK": str(rank)}) for rank in range(rank_count)],
        }[launcher]
        self.jobs.append(Job(processes, self.directory / f"job{len(self.jobs)}.log", launcher == "none"))
        return self.jobs[-1]

    def start_ranks(self, arguments_by_rank):
        """Starts one process per rank over TCP, each with its own arguments."""
        world_size = str(len(arguments_by_rank))
        variables = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "MESHWRIGHT_PORT": str(get_free_port())}
        processes = [
            ([BIN / "meshwright", *arguments], variables | {"RANK": str(rank)})
            for rank, arguments in enumerate(arguments_by_rank)
        ]
        self.jobs.append(Job(processes, self.directory / f"job{len(self.jobs)}.log", forks_ranks=False))
        return self.jobs[-1]

    def merge_checkpoint(self, checkpoint):
        """Merges `checkpoint` into merged.safetensors, and returns that file's bytes."""
        self.run_command("merge", checkpoint, "-o", "merged.safetensors")
        return (self.directory / "merged.safetensors").read_bytes()

    def write_file(self, name, content):
        """Writes `content` to the file `name`, as JSON unless it is a string. Returns `name`."""
        (self.directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    def compile_library(self, source):
        """Compiles C `source` to a shared library for LD_PRELOAD, and returns its path."""
        library = self.directory / "preloaded.so"
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
        return str(library)

    def read_files(self, directory):
        return {path.name: path.read_bytes() for path in (self.directory / directory).iterdir()}

    def get_saved_step(self, job_arguments):
        """Returns the step of the checkpoint "ckpt", and checks that the checkpoint loads."""
        result = self.run_command("run", *job_arguments, "--load", "ckpt", "--steps", 1, "--json")
        return parse_steps(result.stdout)[0]["step"] - 1
