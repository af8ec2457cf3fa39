/* kmoe doctor on the CPU: the kernels that it gets, the cores that kmoed may use, and their clocks. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/doctor/findings.h"
#include "proto/support/cgroup.h"

#define CPUS "sys/devices/system/cpu"
enum { MAX_CPUS = 8192 };

/* The names and conditions of kernels/cpu/dispatch.c. */
static const char *kernels_for(const char *flags) {
    if (has_word(flags, "asimddp")) return has_word(flags, "i8mm") ? "neon+dotprod+i8mm" : "neon+dotprod";
    if (!has_word(flags, "avx2") || !has_word(flags, "fma")) return "scalar";
    if (!has_word(flags, "avx512bw") || !has_word(flags, "avx512vl") || !has_word(flags, "avx512dq"))
        return has_word(flags, "avx_vnni") ? "avxvnni" : "avx2";
    if (!has_word(flags, "avx512_vnni")) return "avx512";
    if (!has_word(flags, "avx512vbmi")) return "avx512+vnni";
    if (!has_word(flags, "avx512_bf16")) return "avx512+vnni+vbmi";
    return has_word(flags, "amx_int8") && has_word(flags, "amx_bf16") ? "amx" : "avx512+vnni+vbmi+bf16";
}

static void check_features(struct doctor *doctor) {
    struct file_line name = read_line(doctor, "proc/cpuinfo", "model name"),
                     flags = read_line(doctor, "proc/cpuinfo", "flags");
    if (!*flags.text) flags = read_line(doctor, "proc/cpuinfo", "Features"); /* Arm's */
    const char *kernels = kernels_for(flags.text), *cpu = *name.text ? name.text : "this CPU";
    if (strcmp(kernels, "scalar") != 0) {
        finding(doctor, VERDICT_OK, "CPU", "%s: the %s kernels", cpu, kernels);
    } else if (has_word(flags.text, "hypervisor")) {
        finding(doctor, VERDICT_CHANGE, "CPU",
                "%s: the scalar kernels, which are many times slower, as this virtual machine shows no AVX2 and FMA. "
                "Give it the host's CPU type",
                cpu);
        remedy("qemu-system-x86_64 -cpu host ...");
    } else {
        finding(doctor, VERDICT_NOTE, "CPU",
                "%s: the scalar kernels, which are many times slower; the others need AVX2 and FMA, or on Arm dotprod",
                cpu);
    }
}

/* A list such as "0-3,8". */
static bool list_has(const char *list, long cpu) {
    for (char *end; *list; list = end + (*end == ',')) {
        long first = strtol(list, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        if (end == list) return false;
        if (cpu >= first && cpu <= last) return true;
    }
    return false;
}

struct cores {
    int all, allowed;
    int first_allowed; /* a processor's number */
};

/* A core goes by its lowest processor. */
static struct cores count_cores(const struct doctor *doctor) {
    struct file_line online = read_line(doctor, CPUS "/online", "");
    struct file_line allowed = read_line(doctor, "proc/self/status", "Cpus_allowed_list");
    bool seen[MAX_CPUS] = {0}, taken[MAX_CPUS] = {0};
    struct cores cores = {0};
    for (int cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (!list_has(online.text, cpu)) continue;
        struct file_line siblings =
            read_line(doctor, path_of(CPUS "/cpu%d/topology/thread_siblings_list", cpu).text, "");
        unsigned long core = *siblings.text ? strtoul(siblings.text, NULL, 10) % MAX_CPUS : (unsigned long)cpu;
        cores.all += !seen[core];
        seen[core] = true;
        if (taken[core] || (*allowed.text && !list_has(allowed.text, cpu))) continue;
        taken[core] = true;
        if (!cores.allowed++) cores.first_allowed = cpu;
    }
    return cores;
}

static void check_cores(struct doctor *doctor, struct cores cores) {
    double quota = cgroup_read_limits(doctor->root).processors;
    int threads = (int)fmax(1, fmin(cores.allowed, floor(quota)));
    const char *plural = threads == 1 ? "" : "s";
    if (!cores.all) {
        finding(doctor, VERDICT_FAULT, "cores", "/" CPUS " cannot be read, and kmoed finds its cores there");
        remedy("sudo mount -t sysfs sysfs /sys");
    } else if (threads < cores.allowed) {
        finding(doctor, VERDICT_CHANGE, "cores",
                "%d thread%s on %d cores, as the control group's quota is %.3g CPUs. Raise it: CPUQuota= in a unit, or "
                "for a container",
                threads, plural, cores.all, quota);
        remedy("docker update --cpus %d CONTAINER", cores.allowed);
    } else if (cores.allowed < cores.all) {
        finding(doctor, VERDICT_NOTE, "cores",
                "%d thread%s on %d cores, as affinity or a cpuset keeps this shell from the rest. For all of them",
                threads, plural, cores.all);
        remedy("taskset -c %s kmoed ...", read_line(doctor, CPUS "/online", "").text);
    } else {
        finding(doctor, VERDICT_OK, "cores", "%d thread%s, one for each physical core", threads, plural);
    }
}

/* Where the hardware picks the clock, "powersave" is the usual governor, and the preference is what counts. */
static void check_governor(struct doctor *doctor, int cpu) {
    struct file_line governor = read_line(doctor, path_of(CPUS "/cpu%d/cpufreq/scaling_governor", cpu).text, "");
    struct file_line preference =
        read_line(doctor, path_of(CPUS "/cpu%d/cpufreq/energy_performance_preference", cpu).text, "");
    struct file_line driver = read_line(doctor, path_of(CPUS "/cpu%d/cpufreq/scaling_driver", cpu).text, "");
    if (!*governor.text) return;
    bool slow = *preference.text ? strstr(preference.text, "power") != NULL
                                 : !strcmp(governor.text, "powersave") && strcmp(driver.text, "intel_pstate") != 0;
    if (!strcmp(governor.text, "performance")) {
        finding(doctor, VERDICT_OK, "governor", "performance");
        return;
    }
    finding(doctor, slow ? VERDICT_CHANGE : VERDICT_NOTE, "governor", "%s%s%s, which %s", governor.text,
            *preference.text ? " with the preference " : "", preference.text,
            slow ? "holds the clocks down" : "raises the clocks only once a request has begun");
    remedy("echo performance | sudo tee /" CPUS "/cpu*/cpufreq/scaling_governor");
}

void check_processor(struct doctor *doctor) {
    struct cores cores = count_cores(doctor);
    check_features(doctor);
    check_cores(doctor, cores);
    check_governor(doctor, cores.first_allowed);
}
