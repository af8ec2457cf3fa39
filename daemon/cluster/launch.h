/* How mpirun has started this process. */
#pragma once

struct launch {
    int rank, ranks; /* 0 and 1 without mpirun */
    int neighbours;  /* the other ranks on this machine */
};

/* Also undoes mpirun's own binding, so call it before any thread starts. */
struct launch launch_discover(void);
