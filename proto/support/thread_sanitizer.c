/* What ThreadSanitizer is not to report, in a build that has it. */
#ifdef __SANITIZE_THREAD__

const char *__tsan_default_suppressions(void);

/* libzmq is not instrumented, and passes memory between its threads through atomics that the sanitizer cannot see. So
 * its own calls of malloc, memcpy and the like, and those of libsodium, which decrypts for it, would look like races.
 * Every access by kmoe's code is still checked. */
const char *__tsan_default_suppressions(void) {
    return "called_from_lib:libzmq.so\ncalled_from_lib:libsodium.so\n";
}

#endif
