"""Limits of either version of cgroups count, on the process's own group or on any above it."""

import os

import pytest

from tokenmill.system import machine

VERSION_1 = "5:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n1:name=systemd:/other\n"
VERSION_2 = "0::/slurm/job\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Returns a function that writes the files of a host with 96 CPUs."""
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_without_cgroups_the_host_is_the_limit(cgroups):
    assert machine.cpus() == 96
    assert machine.memory() > 2**28


def test_version_1(cgroups):
    cgroups(
        {
            "membership": VERSION_1,
            "cpu/slurm/job/cpu.cfs_quota_us": "-1\n",
            "cpu/slurm/job/cpu.cfs_period_us": "100000\n",
            "cpu/slurm/cpu.cfs_quota_us": "200000\n",
            "cpu/slurm/cpu.cfs_period_us": "50000\n",
            "memory/slurm/job/memory.limit_in_bytes": "1000000\n",
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
        }
    )
    assert machine.cpus() == 4
    assert machine.memory() == 1000000


@pytest.mark.parametrize(("quota", "cpus"), [("250000", 2), ("50000", 1), ("max", 96)])
def test_a_quota_is_rounded_down_to_at_least_one_cpu(cgroups, quota, cpus):
    cgroups({"membership": VERSION_2, "slurm/job/cpu.max": f"{quota} 100000\n"})
    assert machine.cpus() == cpus
