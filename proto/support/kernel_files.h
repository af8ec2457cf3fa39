/* Numbers from the text files under /proc and /sys. */
#pragma once

#include <stdint.h>
#include <stdio.h>

/* Opens FOLDER/NAME for reading; NULL if it is absent. */
FILE *kernel_file_open(const char *folder, const char *name);

/* The number after the first word that equals `key`, or the first word if `key` is NULL. Gives `absent` where there is
 * no such file, word or number. */
int64_t kernel_file_number(const char *folder, const char *name, const char *key, int64_t absent);
