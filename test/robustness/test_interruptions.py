"""Tests runs that are interrupted, diverge or fill the disk, and checks long runs for resource leaks."""

import os
import re
import signal
import subprocess

import numpy
import pytest
from jobs import parse_steps, read_process_status
from safetensors.numpy import load_file


@pytest.mark.parametrize(
    "launcher, signal_number",
    [
        *[("none", signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)],
        ("tcp", signal.SIGTERM),
    ],
)
def test_signal_saves_and_same_command_resumes(workspace, launcher, signal_number):
    arguments = workspace.compile_demo(2)
    resume_arguments = ["run", *arguments, "--load", "ckpt", "--save", "ckpt", "--json", "--steps"]
    job = workspace.start_job(launcher, 2, *resume_arguments, 1_000_000)
    job.wait_for_step(2)
    job.processes[-1].send_signal(signal_number)
    assert set(job.wait_for_exit()) == {1}
    interrupted_steps = parse_steps(job.read_output())
    assert f"interrupted; saved step {len(interrupted_steps)} to" in job.read_messages()
    resumed_steps = parse_steps(workspace.run_command(*resume_arguments, len(interrupted_steps) + 5).stdout)
    assert [step["loss"] for step in interrupted_steps + resumed_steps] == workspace.get_losses(
        *arguments, "--steps", len(interrupted_steps) + 5
    )


@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_signal_handlers_do_not_change_results(workspace, monkeypatch, thread_count):
    """Simulates a profiler's timer signal. Some oneDNN matmul kernels run with the stack pointer in the heap."""
    monkeypatch.setenv("OMP_THREAD_LIMIT", thread_count)
    arguments = [*workspace.compile_demo(1), "--steps", 500]
    expected = workspace.get_losses(*arguments)
    timer_source = """
    #include <signal.h>
    #include <sys/time.h>
    static void ignore_signal(int signal_number) {}
    __attribute__((constructor)) static void start_timer(void) {
      signal(SIGALRM, ignore_signal);
      setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, 0);
    }"""
    monkeypatch.setenv("LD_PRELOAD", workspace.compile_library(timer_source))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    assert workspace.get_losses(*arguments) == expected


def test_non_finite_loss_stops_run(workspace):
    arguments = workspace.compile_demo(2, optimizer={"type": "sgd", "lr": 1e3})
    stderr = workspace.run_command(
        "run", *arguments, "--steps", 100, "--save", "ckpt", "--save-every", 1, expected_status=1
    ).stderr
    match = re.search(r"is -?(?:nan|inf) at step (\d+); .*still holds step (\d+)", stderr)
    assert match and int(match[1]) == int(match[2]) + 1, stderr
    workspace.run_command("merge", "ckpt", "-o", "weights.safetensors")
    assert all(
        numpy.isfinite(weight).all() for weight in load_file(workspace.directory / "weights.safetensors").values()
    )


def test_full_disk_stops_run_and_preserves_checkpoint(workspace):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode != 0:
        pytest.skip("cannot create the mount namespace for a small tmpfs")
    arguments = workspace.compile_demo(2)
    workspace.run_command("run", *arguments, "--steps", 2, "--save", "first")
    checkpoint_bytes = sum(file.stat().st_size for file in (workspace.directory / "first").iterdir())
    (workspace.directory / "disk").mkdir()
    script = f"""mount -t tmpfs -o size={checkpoint_bytes * 3 // 2} tmpfs disk && cp -r first disk/ckpt &&
        "$@"; status=$?; cp -r disk/ckpt ckpt; exit $status"""
    small_disk_prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    resume_flags = ["--steps", 4, "--load", "disk/ckpt", "--save", "disk/ckpt"]
    assert (
        "No space left on device"
        in workspace.run_command(
            "run", *arguments, *resume_flags, expected_status=1, command_prefix=small_disk_prefix
        ).stderr
    )
    assert workspace.get_saved_step(arguments) == 2


def test_memory_and_file_descriptors_do_not_leak(workspace, request):
    def measure_usage():
        pids = job.list_processes()
        host_kib = sum(int(read_process_status(pid, "RssAnon")) for pid in pids)
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        device_mib = subprocess.check_output(query).split() if workspace.device == "cuda" else []
        return host_kib, device_mib, sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

    steps, warmup_steps = request.config.getoption("--long-run"), 250
    # Ranks that share a GPU would take minutes.
    rank_count = 2 if workspace.device == "cpu" else 1
    save_flags = ["--save", "ckpt", "--save-every", 100]
    job = workspace.start_job(
        "none", rank_count, "run", *workspace.compile_demo(rank_count), "--steps", 10**7, "--json", *save_flags
    )
    job.wait_for_step(warmup_steps)
    initial_usage = measure_usage()
    for step in range(warmup_steps, warmup_steps + steps, 250):
        job.wait_for_step(step + 250)
    final_usage = measure_usage()
    print(f"host KiB, GPU MiB and descriptors: {initial_usage}, and {steps} steps later {final_usage}")
    # The margins allow for a save in progress, which holds a buffer and a file on each rank.
    assert (
        final_usage[0] - initial_usage[0] < 1024
        and final_usage[1] == initial_usage[1]
        and final_usage[2] - initial_usage[2] <= 4
    )
