/* The product's threads, locks, sleeps and time under the clock. Whatever would block hands the turn on instead. */
#include "tests/emulator/clock/turns.h"

#include <cstdarg>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

using namespace emulator;

namespace {

constexpr double EPOCH = 1;           /* the product takes 0 for no time */
constexpr int SPINNING_READS = 16;    /* a thread that reads the clock so often, and does nothing else, is spinning */
constexpr double LONGEST_DOZE = 1e-3; /* a shorter sleep is one turn of a loop that polls */

std::map<pthread_t, HostThread *> started;

double seconds_of(const timespec &time) {
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

void sleep_on(const void *key, double seconds) {
    double end = clock_now() + seconds;
    wait_for(seconds < LONGEST_DOZE ? Wait{key, INFINITY, true, end} : Wait{key, end});
}

void lock(pthread_mutex_t *mutex) {
    this_thread().clock_reads = 0;
    while (pthread_mutex_trylock(mutex)) wait_for({mutex});
}

void unlock(pthread_mutex_t *mutex) {
    pthread_mutex_unlock(mutex);
    wake(mutex);
}

int await_condition(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline) {
    unlock(mutex);
    wait_for({condition, deadline});
    lock(mutex);
    return clock_now() >= deadline ? ETIMEDOUT : 0;
}

} // namespace

extern "C" {

WRAPPED(int, pthread_create)
(pthread_t *id, const pthread_attr_t *attributes, void *(*function)(void *), void *argument) noexcept {
    HostThread &thread = add_thread();
    using Body = std::function<void *()>;
    auto body = std::make_unique<Body>([=, &thread] {
        begin_thread(thread);
        void *result = function(argument);
        end_thread();
        return result;
    });
    auto enter = [](void *own) { return (*std::unique_ptr<Body>(static_cast<Body *>(own)))(); };
    if (int error = pthread_create(id, attributes, enter, body.release()))
        fail("cannot start a thread: %s", strerror(error));
    started[*id] = &thread;
    return 0;
}

WRAPPED(int, pthread_join)(pthread_t id, void **result) {
    while (!started.at(id)->ended) wait_for({started.at(id)});
    return pthread_join(id, result);
}

WRAPPED(int, pthread_mutex_lock)(pthread_mutex_t *mutex) noexcept {
    lock(mutex);
    return 0;
}

WRAPPED(int, pthread_mutex_unlock)(pthread_mutex_t *mutex) noexcept {
    unlock(mutex);
    return 0;
}

WRAPPED(int, pthread_cond_wait)(pthread_cond_t *condition, pthread_mutex_t *mutex) {
    return await_condition(condition, mutex, INFINITY);
}

/* The product's conditions all use the monotonic clock. */
WRAPPED(int, pthread_cond_timedwait)(pthread_cond_t *condition, pthread_mutex_t *mutex, const timespec *deadline) {
    return await_condition(condition, mutex, seconds_of(*deadline) - EPOCH);
}

WRAPPED(int, pthread_cond_clockwait)
(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t /*clock*/, const timespec *deadline) {
    return await_condition(condition, mutex, seconds_of(*deadline) - EPOCH);
}

WRAPPED(int, pthread_cond_signal)(pthread_cond_t *condition) noexcept {
    wake(condition);
    return 0;
}

WRAPPED(int, pthread_cond_broadcast)(pthread_cond_t *condition) noexcept {
    wake(condition);
    return 0;
}

WRAPPED(long, syscall)(long number, ...) noexcept { // NOLINT(cert-dcl50-cpp): the C library's signature
    void *a[6];
    va_list arguments;
    va_start(arguments, number);
    for (void *&argument : a) argument = va_arg(arguments, void *);
    va_end(arguments);
    if (number != SYS_futex) return syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    auto word = [](void *argument) { return static_cast<unsigned>(reinterpret_cast<uintptr_t>(argument)); };
    if (word(a[1]) == FUTEX_WAKE_PRIVATE)
        wake(a[0]);
    else if (*static_cast<unsigned *>(a[0]) == word(a[2]))
        sleep_on(a[0], a[3] ? seconds_of(*static_cast<timespec *>(a[3])) : INFINITY);
    return 0;
}

WRAPPED(int, nanosleep)(const timespec *duration, timespec * /*left*/) {
    sleep_on(nullptr, seconds_of(*duration));
    return 0;
}

WRAPPED(int, sched_yield)() noexcept {
    sleep_on(nullptr, 0);
    return 0;
}

/* Only one thread runs at once, so binding it to a core would only keep it behind other programs. */
WRAPPED(int, pthread_setaffinity_np)(pthread_t /*id*/, size_t /*bytes*/, const cpu_set_t * /*set*/) noexcept {
    return 0;
}

WRAPPED(int, clock_gettime)(clockid_t clock, timespec *time) noexcept {
    if (clock != CLOCK_MONOTONIC) return clock_gettime(clock, time);
    if (!clock_in_operation() && ++this_thread().clock_reads == SPINNING_READS) sleep_on(nullptr, 0);
    double whole = 0, fraction = modf(EPOCH + clock_now(), &whole);
    *time = {static_cast<time_t>(whole), static_cast<long>(1e9 * fraction)};
    return 0;
}
}
