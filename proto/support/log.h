/* One line a message on standard error. Any thread may log. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO, LOG_LEVEL_DEBUG };

/* Messages less urgent than `level` are dropped. The default is LOG_LEVEL_INFO. */
void log_set_level(enum log_level level);

bool log_shows(enum log_level level);

/* If standard error is systemd's journal, each line then carries its priority. */
void log_detect_journal(void);

/* Each line also goes to `file`, with the time. Call this before any thread starts. */
void log_set_file(FILE *file);
void log_to_file_only(const char *text);

/* For a terminal: a line that the next one, of either kind, is written over. */
void log_show_passing(const char *text);

void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
