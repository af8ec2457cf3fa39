/* Choosing one token's experts on the CPU. */
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/routing.h"

/* Turns logits [experts] into scores in place, and writes the top_k experts, best first, with their mixing weights.
 * `bias` may be NULL. `scratch` holds experts + groups floats. NaN logits give valid experts and NaN weights. */
void cpu_route(const struct cpu_kernels *kernels, const struct routing *routing, float *logits, const float *bias,
               float *scratch, int32_t *chosen, float *mix);

/* Multiplies each mixing weight by its expert's value in `scales` [experts], unless that is NULL. */
void cpu_scale_mix(const struct routing *routing, const float *scales, const int32_t *chosen, float *mix);

/* As cpu_route, but the experts are those `listed` [top_k]. */
void cpu_route_by_table(const struct cpu_kernels *kernels, const struct routing *routing, float *logits,
                        const float *listed, float *scratch, int32_t *chosen, float *mix);
