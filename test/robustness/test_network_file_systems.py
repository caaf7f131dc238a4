"""Tests checkpoints on file systems that behave like NFS, which a preloaded library simulates."""

import os

import pytest

RESUME_FLAGS = ["--load", "ckpt", "--save", "ckpt", "--steps"]
NFS_SHIM_SOURCE = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Directories cannot be synced, and there are no locks. */
int fsync(int file) {
  struct stat status;
  fstat(file, &status);
  return S_ISDIR(status.st_mode) ? (errno = EINVAL, -1) : syscall(SYS_fsync, file);
}
int flock(int file, int operation) { return errno = ENOLCK, -1; }

/* A stale negative entry in the client's lookup cache hides the new lock file. */
int open(const char *path, int flags, mode_t mode) {
  static int stale_lookups = 3;
  if (strstr(path, "lock.meshwright") && !(flags & O_CREAT) && stale_lookups-- > 0)
    return errno = ENOENT, -1;
  return syscall(SYS_open, path, flags, mode);
}
"""


@pytest.fixture
def nfs(workspace, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", workspace.compile_library(NFS_SHIM_SOURCE))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")


def test_ranks_save_and_resume_despite_stale_lookups_and_unsupported_calls(workspace, nfs):
    arguments = workspace.compile_demo(2)
    (workspace.directory / "ckpt").mkdir()
    (workspace.directory / "ckpt/.nfs000000000001").touch()
    for step_count in [2, 4]:
        job = workspace.start_job("tcp", 2, "run", *arguments, *RESUME_FLAGS, step_count)
        assert job.wait_for_exit() == [0, 0], job.read_messages()
    assert workspace.get_saved_step(arguments) == 4


def test_without_locks_run_does_not_replace_checkpoint_of_other_run(workspace, nfs):
    arguments = workspace.compile_demo(1)
    first_job = workspace.start_job("none", 1, "run", *arguments, *RESUME_FLAGS, 10**9, "--json")
    first_job.wait_for_step(1)
    workspace.run_command("run", *arguments, *RESUME_FLAGS, 3)
    first_job.processes[0].terminate()
    assert first_job.wait_for_exit() == [2] and "a checkpoint that this run did not load" in first_job.read_messages()
    assert workspace.get_saved_step(arguments) == 3


def test_unreadable_index_is_not_treated_as_fresh_start(workspace):
    (workspace.directory / "ckpt").mkdir()
    os.symlink("index.json", workspace.directory / "ckpt/index.json")
    stderr = workspace.run_command("run", *workspace.compile_demo(1), *RESUME_FLAGS, 1, expected_status=2).stderr
    assert "index.json: error: cannot read the file: Too many levels of symbolic links" in stderr
