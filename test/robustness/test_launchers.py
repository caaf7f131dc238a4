"""Tests jobs under real launchers, on one host and on several hosts that network namespaces simulate."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import (
    BIN,
    EXAMPLES,
    MPI_ENVIRONMENT,
    MPI_SINGLE_HOST_FLAGS,
    Job,
    get_free_port,
    is_alive,
    parse_steps,
    wait_until,
)

DEMO_ARGUMENTS = [
    EXAMPLES / "demo/model.mlir",
    "--strategy",
    EXAMPLES / "demo/dp_tp.json",
    "--data",
    "sums.safetensors",
]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")


@pytest.mark.parametrize("launcher", ["tcp", "torchrun", pytest.param("mpirun", marks=needs_mpi)])
def test_launcher_does_not_change_losses(workspace, launcher):
    arguments = [*workspace.compile_demo(3), "--steps", 20]
    job = workspace.start_job(launcher, 3, "run", *arguments, "--json")
    assert not any(job.wait_for_exit()), job.read_messages()
    assert [step["loss"] for step in parse_steps(job.read_output())] == workspace.get_losses(*arguments)


def start_processes(workspace, processes):
    """Starts a job. `processes` has a (command, environment variables) pair per process."""
    workspace.jobs.append(Job(processes, workspace.directory / f"job{len(workspace.jobs)}.log", False))
    return workspace.jobs[-1]


def wait_for_losses(job):
    assert not any(job.wait_for_exit()), job.read_messages()
    return [step["loss"] for step in parse_steps(job.read_output())]


def get_torchrun_command(process_count, port):
    return [*TORCHRUN, "--nproc-per-node", process_count, "--master-addr", "127.0.0.1", "--master-port", port]


@needs_mpi
def test_torchrun_inside_mpirun_is_one_job(workspace):
    arguments = [*workspace.compile_demo(2), "--steps", 3]
    launchers = ["mpirun", *MPI_SINGLE_HOST_FLAGS, "-n", 1, *get_torchrun_command(2, get_free_port())]
    command = [*launchers, BIN / "meshwright", "run", *arguments, "--json"]
    job = start_processes(workspace, [(command, MPI_ENVIRONMENT | {"MESHWRIGHT_PORT": str(get_free_port())})])
    assert wait_for_losses(job) == workspace.get_losses(*arguments)


@needs_mpi
def test_launcher_of_another_mpi_is_rejected(workspace):
    variables = MPI_ENVIRONMENT | {"PMI_RANK": "0", "PMI_SIZE": "2", "OMPI_MCA_ess_singleton_isolated": "1"}
    job = start_processes(
        workspace, [([BIN / "meshwright", "run", *workspace.compile_demo(2)], variables | {"OMPI_MCA_btl": "self"})]
    )
    assert job.wait_for_exit() == [2]
    assert "PMI_SIZE is 2, but MPI_COMM_WORLD has size 1" in job.read_messages()


@needs_mpi
def test_rank_that_caught_a_timeout_does_not_wait_in_mpi_finalize(workspace):
    command = ["mpirun", *MPI_SINGLE_HOST_FLAGS, "-n", 2, BIN / "runtime-tests", "[mpi-stall]", "--use-colour", "no"]
    job = start_processes(workspace, [(command, MPI_ENVIRONMENT)])
    assert job.wait_for_exit() != [0]
    assert "All tests passed (1 assertion" in job.read_output()


@pytest.mark.parametrize("prefix", ["exec", ""], ids=["child", "grandchild"])
def test_rank_detects_that_torchrun_was_killed(workspace, prefix):
    # Rank 1 never joins, so rank 0 waits in the rendezvous.
    script = f'[ "$RANK" = 1 ] || {prefix} "$@"; exit 0'
    port = get_free_port()
    command = [*get_torchrun_command(2, get_free_port()), "sh", "-c", script, "sh", BIN / "meshwright", "run"]
    job = start_processes(workspace, [([*command, *workspace.compile_demo(2)], {"MESHWRIGHT_PORT": str(port)})])
    listening_socket = f"0100007F:{port:04X} 00000000:0000 0A"
    wait_until(lambda: listening_socket in Path("/proc/net/tcp").read_text(), 0.05)
    job.list_processes()
    job.processes[0].kill()
    job.wait_for_exit()
    assert "the launcher exited while rank 0 waited for rank 1" in job.read_messages()


class VirtualHosts:
    """Network namespaces that simulate hosts. They are connected by a private bridge with no external route."""

    def __init__(self, host_count):
        self.prefix = f"meshwright-{os.getpid()}-"
        self.addresses = [f"10.77.0.{index + 1}" for index in range(host_count)]

    def run_ip_command(self, host, command):
        subprocess.run(["ip", "-n", self.prefix + host, *command.split()], check=True)

    def create_network(self):
        self.run_ip_command("switch", "link add hub up type bridge")
        for index, address in enumerate(self.addresses):
            subprocess.run(["ip", "netns", "add", self.prefix + address], check=True)
            self.run_ip_command("switch", f"link add port{index} type veth peer eth0 netns {self.prefix}{address}")
            self.run_ip_command("switch", f"link set port{index} master hub up")
            for command in [f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                self.run_ip_command(address, command)

    def get_command_prefix(self, index, hosts_file="/etc/hosts"):
        """Returns the prefix that runs a command on host `index`, with `hosts_file` as its /etc/hosts."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        namespace = self.prefix + self.addresses[index]
        return ["ip", "netns", "exec", namespace, "unshare", "--mount", "sh", "-c", script, hosts_file]

    def get_mpirun_command(self, directory):
        """Returns an mpirun command that runs on host 0, and starts the other hosts' ranks with a mock of ssh."""
        agent_script = directory / "enter"
        enter_command = f'ip netns exec "{self.prefix}$host" unshare --uts sh -c "hostname host${{host##*.}}; $*"'
        agent_script.write_text(f"#!/bin/sh\nhost=$1; shift\nexec {enter_command}\n")
        agent_script.chmod(0o755)
        mca_parameters = {"plm_rsh_agent": agent_script, "plm_rsh_no_tree_spawn": 1, "btl": "self,tcp", "rtc": "^hwloc"}
        flags = [word for mca_parameter in mca_parameters.items() for word in ("--mca", *mca_parameter)]
        hosts = ["--host", ",".join(self.addresses), "--bind-to", "none", "--leave-session-attached"]
        return ["ip", "netns", "exec", self.prefix + self.addresses[0], "mpirun", *hosts, *flags]


@pytest.fixture
def hosts():
    virtual_hosts = VirtualHosts(4)
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", virtual_hosts.prefix + "switch"]).returncode != 0
    ):
        pytest.skip("network namespaces cannot be created without the ip tool and privileges")
    try:
        virtual_hosts.create_network()
        yield virtual_hosts
    finally:
        for host in ["switch", *virtual_hosts.addresses]:
            subprocess.run(["ip", "netns", "delete", virtual_hosts.prefix + host])


@needs_mpi
def test_ranks_on_four_hosts_match_one_device(workspace, hosts):
    job = workspace.start_job(
        "mpirun", 4, "verify", *DEMO_ARGUMENTS, mpirun=hosts.get_mpirun_command(workspace.directory)
    )
    assert job.wait_for_exit() == [0], job.read_messages()
    assert "the plan on 4 CPU ranks matches one device" in job.read_output()


@needs_mpi
def test_link_failure_ends_job(workspace, hosts):
    arguments = workspace.compile_demo(4)
    run_flags = ["--save", "ckpt", "--save-every", 2, "--steps", 100_000, "--json", "--timeout", 3]
    job = workspace.start_job(
        "mpirun", 4, "run", *arguments, *run_flags, mpirun=hosts.get_mpirun_command(workspace.directory)
    )
    # The save of step 2 is committed before the save of step 4 begins.
    job.wait_for_step(5)
    rank_pids = [job.get_rank_pid(rank) for rank in range(4)]
    hosts.run_ip_command("switch", "link set port2 down")
    wait_until(lambda: not any(map(is_alive, rank_pids)))
    assert "waited 3 s for rank" in job.read_messages()
    assert workspace.get_saved_step(arguments) >= 2


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_two_hosts_connect_when_rank_zero_host_resolves_to_loopback(workspace, hosts, launcher):
    """The hosts also have equal names, so under CUDA, NCCL must not be restricted to loopback."""
    arguments = [*workspace.compile_demo(4), "--steps", 3]
    processes = []
    for rank in range(4):
        host_index = rank // 2
        hosts_file = workspace.directory / f"hosts{host_index}"
        hosts_file.write_text(f"{hosts.addresses[0] if host_index else '127.0.1.1'} node08\n")
        variables = {
            "torchrun": {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node08"},
            "srun": {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "node[08-09]"},
        }[launcher]
        command = [BIN / "meshwright", "run", *arguments, "--json", "--timeout", 60]
        processes.append(([*hosts.get_command_prefix(host_index, hosts_file), *command], variables))
    assert wait_for_losses(start_processes(workspace, processes)) == workspace.get_losses(*arguments)


def test_concurrent_slurm_jobs_on_one_host_stay_separate(workspace, hosts):
    # The step counts differ, so ranks of two jobs could not finish together.
    arguments = [[*workspace.compile_demo(2), "--steps", step_count] for step_count in (2, 3, 4)]
    jobs = []
    for job_id, job_arguments in enumerate(arguments):
        command = [*hosts.get_command_prefix(0), BIN / "meshwright", "run", *job_arguments, "--json"]
        step = {"SLURM_JOB_ID": str(job_id), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
        jobs.append([start_processes(workspace, [(command, step | {"SLURM_PROCID": "0"})]), command, step])
    for _, command, step in reversed(jobs):
        assert start_processes(workspace, [(command, step | {"SLURM_PROCID": "1"})]).wait_for_exit() == [0]
    for (job, _, _), job_arguments in zip(jobs, arguments, strict=True):
        assert wait_for_losses(job) == workspace.get_losses(*job_arguments)


def test_torchrun_job_starts_when_default_port_is_in_use(workspace, hosts):
    arguments = [*workspace.compile_demo(2), "--steps", 3]
    prefix = hosts.get_command_prefix(0)
    other_job = start_processes(workspace, [([*prefix, *get_torchrun_command(1, 29501), "sleep", 600], {})])
    # torchrun's TCPStore listens on port 29501 before the worker starts.
    assert other_job.get_rank_pid(0)
    command = [*prefix, *get_torchrun_command(2, 29500), BIN / "meshwright", "run", *arguments, "--json"]
    assert wait_for_losses(start_processes(workspace, [(command, {})])) == workspace.get_losses(*arguments)
