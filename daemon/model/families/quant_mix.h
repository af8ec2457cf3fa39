/* Which type each of a model's matrices gets when it is quantised. */
#pragma once

#include "daemon/checkpoint/description.h"
#include "proto/support/error.h"

enum quant_mix { QUANT_NONE, QUANT_INT4, QUANT_INT8 };

/* Sets the types in memory of the matrices that the files hold as floats. Fails if there are none. */
bool quant_mix_apply(enum quant_mix mix, struct description *description, struct error *error);
