"""Free memory under each kind of limit. The cgroups are folders, laid out as the kernel's are."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from support.reference import SMOL

from jaxfid.config.settings import MeshSettings
from jaxfid.runtime import devices, host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

GB = 1 << 30
HOST, RESIDENT, DATA, MAPPED = 64 * GB, 1 * GB, 2 * GB, 5 * GB
NO_V1_LIMIT = 9223372036854771712


def v2(limit, used, cached=0, high="max"):
    stat = f"anon 7\nfile 7\nactive_file {cached * 3 // 4}\ninactive_file {cached // 4}"
    return {"max": limit, "high": high, "current": used, "stat": stat}


def v1(limit, used, cached=0):
    stat = f"active_file 7\ntotal_active_file {cached * 3 // 4}\ntotal_inactive_file {cached // 4}"
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


@pytest.fixture
def rlimits(tmp_path, monkeypatch):
    """A host with no limits. What is put in this dictionary becomes the process's soft limit."""
    limits = {}
    process = SimpleNamespace(
        memory_info=lambda: SimpleNamespace(rss=RESIDENT, data=DATA, vms=MAPPED),
        rlimit=lambda kind: (limits.get(kind, psutil.RLIM_INFINITY), psutil.RLIM_INFINITY),
    )
    monkeypatch.setattr(psutil, "Process", lambda: process)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    monkeypatch.setattr(host, "_PROC", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return limits


@pytest.fixture
def enter(tmp_path, rlimits):
    def enter(own, top, levels):
        (tmp_path / "cgroup").write_text(f"{own}\n3:cpu,cpuacct:/other\n1:name=systemd:/\n")
        (tmp_path / "mountinfo").write_bytes(
            b"20 1 8:1 / /media/caf\xe9\\040disk rw - ext4  rw\n"
            + f"30 20 0:26 {top} {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw\n".encode()
            + f"31 20 0:27 {top} {tmp_path}/v1 rw - cgroup cgroup rw,memory\n".encode()
            + f"32 20 0:28 {top} {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n".encode()
        )
        for level, files in levels.items():
            (tmp_path / level).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / level / f"memory.{name}").write_text(f"{content}\n")

    return enter


CGROUPS = {
    "v2 container": ("0::/", "/", {"v2": v2(8 * GB, GB)}, 7),
    "v2 without a limit": ("0::/a", "/", {"v2/a": v2("max", GB)}, 64),
    "v2 above the host's": ("0::/a", "/", {"v2/a": v2(99 * GB, GB)}, 64),
    "v2 throttled": ("0::/a", "/", {"v2/a": v2(8 * GB, GB, high=4 * GB)}, 3),
    "v2 over its limit": ("0::/a", "/", {"v2/a": v2("max", 5 * GB, high=4 * GB)}, 0),
    "v2 full of cached files": ("0::/", "/", {"v2": v2(8 * GB, 8 * GB, cached=6 * GB)}, 6),
    "v2 job above its task": (
        "0::/slurm/job_7/step_0/task_0",
        "/",
        {"v2/slurm/job_7": v2(8 * GB, 3 * GB), "v2/slurm/job_7/step_0": v2("max", GB)},
        5,
    ),
    "v2 pod that a sibling fills": (
        "0::/pod/a:b",
        "/",
        {"v2/pod": v2(16 * GB, 14 * GB), "v2/pod/a:b": v2(8 * GB, GB), "v2/pod/c": v2(GB, GB)},
        2,
    ),
    "v1 without a limit": ("4:memory:/", "/", {"v1": v1(NO_V1_LIMIT, GB)}, 64),
    "v1 container": ("4:memory:/docker/x", "/docker/x", {"v1": v1(8 * GB, 5 * GB, 4 * GB)}, 7),
    "v1 inside a container": (
        "4:memory:/docker/x/inner",
        "/docker/x",
        {"v1": v1(8 * GB, GB), "v1/inner": v1(4 * GB, GB)},
        3,
    ),
    "v1 job, with v2 mounted too": (
        "4:memory:/slurm/job_7/step_0\n0::/",
        "/",
        {"v1/slurm/job_7": v1(8 * GB, 2 * GB), "v1/slurm/job_7/step_0": v1(NO_V1_LIMIT, GB)},
        6,
    ),
    "v1 with the limit alone": ("4:memory:/", "/", {"v1": {"limit_in_bytes": 8 * GB}}, 8),
    "another's cgroup": ("4:memory:/mine", "/theirs", {"v1": v1(GB, GB)}, 64),
}


@pytest.mark.parametrize(("own", "top", "levels", "left"), CGROUPS.values(), ids=CGROUPS)
def test_the_tightest_cgroup_counts(own, top, levels, left, enter):
    enter(own, top, levels)
    assert host.free_memory() == left * GB


@pytest.mark.parametrize(
    ("job", "left"),
    [
        ({}, 64),
        ({"MEM_PER_NODE": 8192, "CPUS_ON_NODE": 4}, 7),
        ({"MEM_PER_CPU": 1024, "CPUS_ON_NODE": 4}, 3),
        ({"MEM_PER_NODE": 0, "CPUS_ON_NODE": 4}, 64),
    ],
)
def test_a_slurm_job_with_no_cgroup_keeps_to_its_share(job, left, rlimits, monkeypatch):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert host.free_memory() == left * GB


def test_the_devices_get_the_least_of_all_limits(enter, rlimits):
    mesh = devices.make_mesh(MeshSettings(1, 1))
    enter("0::/", "/", {"v2": v2(9 * GB, GB)})
    rlimits[psutil.RLIMIT_AS] = 20 * GB
    assert devices.free_bytes(mesh) == 8 * GB
    rlimits[psutil.RLIMIT_AS] = 12 * GB
    assert devices.free_bytes(mesh) == 12 * GB - MAPPED
    rlimits[psutil.RLIMIT_DATA] = 3 * GB
    assert devices.free_bytes(mesh) == 3 * GB - DATA


@pytest.mark.slow
def test_a_check_counts_a_real_limit_of_3_gb(tmp_path):
    limited = ["bash", "-c", f'ulimit -d {3 * 10**9 >> 10} && exec "$@"', "-", sys.executable]
    arguments = ["-m", "jaxfid", "command=check", f"models=[{SMOL}]", "task.limit=1"]
    done = subprocess.run([*limited, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < float(re.search(r"([\d.]+) GB is free", done.stdout)[1]) < 3
