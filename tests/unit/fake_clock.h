/* Makes the engine measure by the fake model's clock. It is for a test's own file: from the helpers' archive, the
 * linker would give it to every test that reads the time. */
#pragma once

#include <math.h>
#include <time.h>

#include "tests/unit/fake_engine.h"

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name,misc-definitions-in-headers)
int clock_gettime(clockid_t clock, struct timespec *now) {
    (void)clock;
    double seconds = 1 + fake.seconds * fake.tick;
    *now = (struct timespec){(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
    return 0;
}
