"""kmoe doctor, on this machine and on copies of others' /proc and /sys."""

import re

import pytest
from harness import DEMO_MODEL, ONE_CORE, run

CPUS, HUGE, NODES = "sys/devices/system/cpu", "sys/kernel/mm/transparent_hugepage", "sys/devices/system/node"
MEMORY = "MemTotal: 536870912 kB\nMemAvailable: 500000000 kB\nHugepagesize: 2048 kB\n"
LIMITS = "Max open files  {0}  524288  files\nMax locked memory  8388608  8388608  bytes\n"
SOUND = {
    "proc/cpuinfo": "model name\t: Example\nflags\t\t: fma avx2\n",
    "proc/meminfo": MEMORY,
    "proc/self/limits": LIMITS.format(1024),
    "proc/sys/kernel/osrelease": "6.12.0\n",
    f"{CPUS}/online": "0-3\n",
    **{f"{CPUS}/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 2},{cpu % 2 + 2}\n" for cpu in range(4)},
    f"{HUGE}/enabled": "always [madvise] never\n",
    f"{HUGE}/shmem_enabled": "always advise [never] deny\n",
    **{f"{NODES}/node{node}/cpulist": f"{node},{node + 2}\n" for node in range(2)},
    **{f"{NODES}/node{node}/meminfo": f"Node {node} MemTotal: 268435456 kB\n" for node in range(2)},
}
GPU = {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030000\n"}
GROUP = {"proc/self/cgroup": "0::/\n", "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"}
DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.256.02  Thu May  2\n"
LOADED = {"proc/driver/nvidia/version": DRIVER.replace("470", "580")}


def doctor(*arguments, home):
    result = run("kmoe", *arguments, env={"HF_HUB_CACHE": home})
    assert result.returncode == 0, result.stdout + result.stderr
    return " ".join(result.stdout.split())


@pytest.fixture
def examine(tmp_path):
    def write_and_run(changes):
        for name, text in (SOUND | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return doctor("--connect", "ipc:///nonexistent/kmoed.sock", "doctor", "--root", tmp_path, home=tmp_path)

    return write_and_run


def test_a_sound_machine(examine):
    report = examine({})
    for words in "the avx2 kernels", "2 threads, one for each physical core", "2 nodes of 256", "Nothing needs to":
        assert words in report


@pytest.mark.parametrize(
    "changes, cause, remedy",
    [
        ({"proc/cpuinfo": "flags : sse2 hypervisor\n"}, "no AVX2", "-cpu host"),
        (GROUP | {"sys/fs/cgroup/cpu.max": "150000 100000\n"}, "1 thread on 2 cores", "--cpus 2"),
        ({f"{CPUS}/cpu0/cpufreq/scaling_governor": "powersave\n"}, "holds the clocks down", "echo performance"),
        ({f"{NODES}/node1/meminfo": "Node 1 MemTotal: 0 kB\n"}, "1 of 2 nodes have cores but no", "dmidecode"),
        ({f"{NODES}/node1/meminfo": "Node 1 MemTotal: 67108864 kB\n"}, "beyond 128", "dmidecode"),
        ({"proc/sys/kernel/numa_balancing": "1\n"}, "balancing is on", "numa_balancing=0"),
        ({"proc/sys/kernel/osrelease": "5.15.0\n"}, "MADV_COLLAPSE", "shmem_enabled"),
        ({f"{HUGE}/enabled": "always madvise [never]\n"}, "slows attention", "echo madvise"),
        ({"proc/meminfo": MEMORY + "HugePages_Free: 4096\n"}, "hugetlbfs", "nr_hugepages=0"),
        ({"proc/meminfo": MEMORY + "SwapTotal: 8388608 kB\n"}, "can be swapped out", "memlock unlimited"),
        ({"proc/self/limits": LIMITS.format(256)}, "only 256", "ulimit -n"),
        ({"proc/sys/kernel/io_uring_disabled": "2\n"}, "uses pread", "io_uring_disabled=0"),
        (GPU | {"sys/module/nouveau/refcnt": "1\n"}, "nouveau", "install nvidia-driver"),
        (GPU | {"proc/driver/nvidia/version": DRIVER}, "470.256.02 is too old", "install nvidia-driver"),
        (GPU, "no driver is loaded", "install nvidia-driver"),
        (GPU | LOADED | {"dev/nvidiactl": ""}, "files in /dev are missing", "nvidia-modprobe -u -c 0"),
        (GPU | LOADED | {".dockerenv": ""}, "this container has no", "--gpus all"),
    ],
)
def test_each_finding_has_its_remedy(examine, changes, cause, remedy):
    report = examine(changes)
    assert cause in report and remedy in report and "would help" in report


def test_a_gpu_of_a_virtual_machine_is_not_this_hosts(examine):
    assert "no NVIDIA GPU" in examine(GPU | {"sys/bus/pci/drivers/vfio-pci/1": ""})


def test_zfs_gives_up_its_cache(examine):
    arc = f"name type data\nsize 4 {11 << 30}\ndata_size 4 {11 << 30}\nc_min 4 {1 << 30}\n"
    assert "486.8 GiB available" in examine({"proc/spl/kstat/zfs/arcstats": arc})


def test_it_agrees_with_the_daemon_on_this_machine(start_daemon, tmp_path):
    daemon = start_daemon(DEMO_MODEL, *ONE_CORE)
    report = doctor("--connect", daemon.endpoint, "doctor", home=tmp_path)
    assert "serves tiny-austen" in report
    assert re.search(r"the (\S+) kernels", report)[1] in daemon.log.replace(",", " ").split()
