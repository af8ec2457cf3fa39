"""The values of --isa, and which of them this CPU can run."""

ISAS = {
    "scalar": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avxvnni": {"avx_vnni"},
    "avx512": {"avx512bw", "avx512vl"},
    "amx": {"amx_int8"},
    "neon": {"asimddp"},
}


def runnable(isa):
    with open("/proc/cpuinfo") as info:
        flags = set(info.read().split())
    return ISAS[isa] <= flags
