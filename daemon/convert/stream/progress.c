/* How far a command has come. */
#include "daemon/convert/stream/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define LINE_SECONDS 10.0

static struct size_text duration(double seconds) {
    struct size_text shown;
    long minutes = (long)(seconds / 60 + 0.5);
    if (seconds < 100)
        snprintf(shown.text, sizeof shown.text, "%.*f s", seconds < 10, seconds);
    else if (minutes < 100)
        snprintf(shown.text, sizeof shown.text, "%ld min", minutes);
    else
        snprintf(shown.text, sizeof shown.text, "%ld h %ld min", minutes / 60, minutes % 60);
    return shown;
}

struct progress progress_start(int64_t total, int64_t before) {
    return (struct progress){total, before, clock_seconds(), 0, isatty(STDERR_FILENO) && log_shows(LOG_LEVEL_INFO)};
}

void progress_show(struct progress *progress, int64_t done) {
    if (done <= progress->before) return;
    double now = clock_seconds(), rate = (double)(done - progress->before) / (now - progress->started);
    char line[160];
    snprintf(line, sizeof line, "%d%% (%s of %s), %s/s, %s left", (int)(100 * (double)done / (double)progress->total),
             size_format(done).text, size_format(progress->total).text, size_format((int64_t)rate).text,
             duration((double)(progress->total - done) / rate).text);
    if (progress->on_terminal) log_show_passing(line);
    if (now < progress->next_line) return;
    progress->next_line = now + LINE_SECONDS;
    if (progress->on_terminal)
        log_to_file_only(line);
    else
        log_info("%s", line);
}

void progress_end(const struct progress *progress) {
    log_info("100%% (%s), in %s", size_format(progress->total).text,
             duration(clock_seconds() - progress->started).text);
}
