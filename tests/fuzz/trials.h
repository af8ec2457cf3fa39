/* What the fuzz targets share: a folder to put an input in, and the checks on what a reader accepts.
 *
 * Where a target has several readers, an input's first byte chooses one; seeds.py writes inputs of that form. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "daemon/checkpoint/preflight.h"

#define FAMILIES "tests/fixtures/families/"
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Empties the folder, and returns its path. */
const char *clear_folder(void);

/* Both return the file's path, which lasts until the next call. The first adds a hole of `hole` bytes. */
const char *put_file(const char *name, const void *bytes, size_t size, int64_t hole);
const char *link_file(const char *folder, const char *name);

/* These abort if a condition does not hold, if a refusal has no message, or if what is accepted is unsound. */
void require(bool condition);
void try_model(const char *path, struct json_object *rope_scaling);
void try_tokenizer(const uint8_t *message, size_t size);
