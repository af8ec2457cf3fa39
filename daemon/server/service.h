/* What the daemon tells the log and the service manager about its state. Without systemd, there is only the log. */
#pragma once

#include "daemon/store/load.h"

struct load_reporter {
    double next_notice, next_line; /* in the load's seconds; zero at first */
    bool on_screen;                /* the terminal's last line shows the progress */
};

/* Shows the rate and the time left, and keeps systemd from timing out a load that goes on. */
void service_loading(struct load_reporter *reporter, const struct load_progress *progress);

/* Clears the terminal's line of progress. */
void service_loading_over(struct load_reporter *reporter);

/* Says what a slow step of the start is doing, and asks systemd for time to do it. */
void service_starting(const char *step);

void service_ready(const char *model, const char *endpoint);

/* Seconds between two pings of systemd's watchdog, or 0 if it wants none. */
double service_ping_interval(void);
void service_ping(void);

/* Asks systemd for the time that running requests may take. */
void service_stopping(double drain_seconds);
/* Likewise, after each step in writing the KV cache to --cache-dir. */
void service_saving(void);
void service_failed(const char *cause);

/* Likewise, and has systemd end the whole service: mpirun may wait for a lost host for many minutes. */
void service_broken(const char *cause);
