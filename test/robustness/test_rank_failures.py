"""If a rank is killed or stalls, the job exits with an error that names the rank, and the checkpoint stays intact."""

import os
import random
import re
import shutil
import signal
import time

import pytest
from jobs import parse_steps, read_process_status, wait_until

LONG_RUN_FLAGS = ["--steps", 1_000_000, "--json"]


@pytest.fixture(params=["none", "tcp", "mpirun"])
def launcher(request, workspace):
    if request.param == "none" and workspace.device == "cpu":
        pytest.skip("without a launcher, CPU ranks are threads")
    if request.param == "mpirun" and (workspace.device == "cuda" or not shutil.which("mpirun")):
        pytest.skip("mpirun is tested on the CPU, where it is installed")
    return request.param


def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: read_process_status(pid, "State") == "T", 0)


def kill_rank_and_check_error(job, rank, after_kill=lambda: None):
    os.kill(job.get_rank_pid(rank), signal.SIGKILL)
    kill_time = time.monotonic()
    after_kill()
    assert all(job.wait_for_exit()), job.read_messages()
    # The peers must detect the failure long before the default --timeout of 300 s.
    assert time.monotonic() - kill_time < 30
    assert re.search(rf"rank {rank}\b", job.read_messages()), job.read_messages()


def test_rank_killed_at_startup(workspace, launcher):
    job = workspace.start_job(launcher, 3, "run", *workspace.compile_demo(3), *LONG_RUN_FLAGS, "--timeout", 3)
    if launcher == "mpirun":
        # The other ranks are still in MPI_Init, and mpirun does not always name the failed rank.
        os.kill(job.get_rank_pid(2), signal.SIGKILL)
        assert all(job.wait_for_exit())
    else:
        kill_rank_and_check_error(job, 2)


def test_rank_killed_in_collective(workspace, launcher):
    job = workspace.start_job(launcher, 3, "run", *workspace.compile_demo(3), *LONG_RUN_FLAGS)
    job.wait_for_step(2)
    # While rank 0 is suspended, the other ranks block in their next collective.
    suspended_pid = job.get_rank_pid(0)
    suspend_process(suspended_pid)
    time.sleep(0.3)
    kill_rank_and_check_error(job, 1, after_kill=lambda: os.kill(suspended_pid, signal.SIGCONT))


def test_rank_killed_before_send(workspace, launcher):
    program = workspace.compile_program("two_stage/model.mlir", {"optimizer": {"type": "adamw"}}, "stages")
    job = workspace.start_job(launcher, 2, "run", program, *LONG_RUN_FLAGS)
    job.wait_for_step(2)
    suspend_process(job.get_rank_pid(0))
    time.sleep(0.3)
    kill_rank_and_check_error(job, 0)


@pytest.mark.parametrize("rank, file", [(1, "shard-*"), (0, "index.json")])
def test_rank_killed_while_saving(workspace, launcher, rank, file):
    arguments = workspace.compile_demo(3)
    job = workspace.start_job(launcher, 3, "run", *arguments, *LONG_RUN_FLAGS, "--save", "ckpt", "--save-every", 1)
    job.wait_for_step(3)
    pid = job.get_rank_pid(rank)

    def is_writing():
        return any(workspace.directory.glob(f"ckpt/{file}.partial-{pid}"))

    def suspend_if_writing():
        suspend_process(pid)
        if is_writing():
            return True
        os.kill(pid, signal.SIGCONT)

    wait_until(lambda: is_writing() and suspend_if_writing(), 0)
    kill_rank_and_check_error(job, rank)
    assert workspace.get_saved_step(arguments) >= 1


def test_timeout_error_names_stalled_rank_and_operation(workspace):
    job = workspace.start_job(
        "tcp",
        2,
        "run",
        *workspace.compile_demo(2),
        *LONG_RUN_FLAGS,
        "--timeout",
        2 if workspace.device == "cpu" else 20,
    )
    job.wait_for_step(2)
    suspend_process(job.get_rank_pid(1))
    assert job.processes[0].wait(60) == 1
    expected = r"rank 0 waited 2 s for rank 1 in '.+'" if workspace.device == "cpu" else "rank 0 waited"
    assert re.search(expected, job.read_messages()), job.read_messages()


def test_random_kills_preserve_checkpoint_and_results(workspace, request):
    arguments, generator, step = workspace.compile_demo(3), random.Random(0), 0
    for _ in range(request.config.getoption("--kills")):
        job = workspace.start_job(
            "tcp", 3, "run", *arguments, *LONG_RUN_FLAGS, "--load", "ckpt", "--save", "ckpt", "--save-every", 1
        )
        job.wait_for_step(step + 3)
        time.sleep(generator.uniform(0, 0.05))
        kill_rank_and_check_error(job, generator.randrange(3))
        # A step is printed before it is saved, and its save may overlap the next step.
        last_printed_step = int(re.findall(r'"step": (\d+)', job.read_output())[-1])
        step = workspace.get_saved_step(arguments)
        assert step in range(last_printed_step - 2, last_printed_step + 1)
    workspace.run_command("run", *arguments, "--steps", step, "--save", "reference")
    for name in ["ckpt", "reference"]:
        workspace.run_command("merge", name, "-o", f"{name}.safetensors")
    assert (workspace.directory / "ckpt.safetensors").read_bytes() == (
        workspace.directory / "reference.safetensors"
    ).read_bytes()


def test_random_kills_of_concurrent_runs_preserve_checkpoint(workspace, request):
    """The kills can also arrive during start-up or the first save, and target either one rank or all ranks of a run."""
    arguments, generator, saved_step = workspace.compile_demo(2), random.Random(1), 0
    resume_arguments = ["run", *arguments, "--load", "ckpt", "--save", "ckpt", "--save-every", 1, "--timeout", 2]
    for _ in range(request.config.getoption("--kills") // 2):
        jobs = [workspace.start_job("tcp", 2, *resume_arguments, *LONG_RUN_FLAGS) for _ in range(2)]
        for job in generator.sample(jobs, 2):
            time.sleep(generator.uniform(0, 0.15))
            job.list_processes()
            for process in generator.sample(job.processes, generator.randint(1, 2)):
                process.kill()
        for job in jobs:
            assert all(job.wait_for_exit()), job.read_messages()
            assert "--overwrite" not in job.read_messages()
        printed_steps = [step["step"] for job in jobs for step in parse_steps(job.read_output())]
        if saved_step or max(printed_steps, default=0) > 2:
            # When a step is printed, the background save of the previous step may still be running.
            min_saved_step = max(saved_step, max(printed_steps, default=0) - 2)
            saved_step = workspace.get_saved_step(arguments)
            assert saved_step >= min_saved_step
    workspace.run_command(*resume_arguments, "--steps", saved_step + 2)
    workspace.run_command("run", *arguments, "--steps", saved_step + 2, "--save", "uninterrupted")
    assert workspace.merge_checkpoint("ckpt") == workspace.merge_checkpoint("uninterrupted")


def test_ranks_save_and_exit_when_torchrun_is_killed(workspace):
    arguments = workspace.compile_demo(2)
    job = workspace.start_job("torchrun", 2, "run", *arguments, *LONG_RUN_FLAGS, "--save", "ckpt")
    job.wait_for_step(2)
    job.processes[0].kill()
    job.wait_for_exit()
    assert workspace.get_saved_step(arguments) == len(parse_steps(job.read_output()))
