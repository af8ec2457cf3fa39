/* From a KTransformers optimize-rules file to pins. */
#pragma once

#include "daemon/placement/pins.h"

/* Fixes in `pins` what the file places, and logs what it cannot honour. */
bool rules_pin(const char *path, const struct description *description, struct pins *pins, struct error *error);
