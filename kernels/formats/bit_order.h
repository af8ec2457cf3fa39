/* The changes to the order of bits between a file's blocks and a panel's, which layout.h describes. */
#pragma once

#include <stdbool.h>

#include "kernels/formats/format.h"

bool bits_are_reordered(enum weight_type type);

/* In place, on the lines of one block. With `inverse`, back to the file's order. */
void reorder_bits(enum weight_type type, uint8_t *lines, bool inverse);
