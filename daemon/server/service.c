/* What the daemon tells the log and the service manager about its state. */
#include "daemon/server/service.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "proto/support/log.h"
#include "proto/support/size.h"

#define NOTICE_SECONDS 0.5
#define LOG_LINE_SECONDS 5.0

/* Each notice during the start or the stop earns two more minutes. */
#define MORE_TIME "EXTEND_TIMEOUT_USEC=120000000\n"

/* A notice is lines of assignments, so a status ends at its first newline. */
static void notify(const char *assignments, const char *status) {
    sd_notifyf(0, "%sSTATUS=%.*s", assignments, (int)strcspn(status, "\n"), status);
}

void service_starting(const char *step) {
    notify(MORE_TIME, step);
}

static void describe_progress(const struct load_progress *progress, char *text, size_t size) {
    int used = snprintf(text, size, "loading: %s of %s", size_format(progress->bytes_done).text,
                        size_format(progress->bytes_total).text);
    if (progress->bytes_per_second <= 0 || !isfinite(progress->seconds_left)) return;
    long left = lround(progress->seconds_left);
    snprintf(text + used, size - used, ", %s/s, %ld:%02ld left", size_format((int64_t)progress->bytes_per_second).text,
             left / 60, left % 60);
}

void service_loading(struct load_reporter *reporter, const struct load_progress *progress) {
    if (progress->seconds < reporter->next_notice) return;
    reporter->next_notice = progress->seconds + NOTICE_SECONDS;
    char text[160];
    describe_progress(progress, text, sizeof text);
    notify(MORE_TIME, text);
    if (isatty(STDERR_FILENO)) {
        /* The cursor goes back to the start, so that a warning overwrites this line. */
        fprintf(stderr, "kmoed: %s\033[K\r", text);
        reporter->on_screen = true;
    } else if (progress->seconds >= reporter->next_line) {
        reporter->next_line = progress->seconds + LOG_LINE_SECONDS;
        log_info("%s", text);
    }
}

void service_loading_over(struct load_reporter *reporter) {
    if (reporter->on_screen) fputs("\033[K", stderr);
    reporter->on_screen = false;
}

void service_ready(const char *model, const char *endpoint) {
    char text[1024];
    snprintf(text, sizeof text, "ready: %s on %s", model, endpoint);
    log_info("%s", text);
    notify("READY=1\n", text);
}

/* A quarter of the limit, so that one ping that is left out does no harm. */
double service_ping_interval(void) {
    uint64_t microseconds;
    return sd_watchdog_enabled(0, &microseconds) > 0 ? (double)microseconds / 4e6 : 0;
}

void service_ping(void) {
    sd_notify(0, "WATCHDOG=1");
}

void service_stopping(double drain_seconds) {
    char assignments[64];
    snprintf(assignments, sizeof assignments, "STOPPING=1\nEXTEND_TIMEOUT_USEC=%.0f\n", (drain_seconds + 30) * 1e6);
    log_info("stopping");
    notify(assignments, "stopping");
}

void service_saving(void) {
    notify(MORE_TIME, "stopping: saving the KV cache");
}

void service_failed(const char *cause) {
    notify("", cause);
}

void service_broken(const char *cause) {
    notify("WATCHDOG=trigger\n", cause);
}
