/* Preloaded into kmoed, this starts a thread before main, as compute-sanitizer does. */
#include <pthread.h>
#include <unistd.h>

static void *idle(void *argument) {
    for (;;) pause();
    return argument;
}

__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, idle, NULL)) _exit(3);
}
