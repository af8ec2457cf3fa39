/* The thread that pins the store, against a driver that only takes notes. */
/* Marker: threads */
#include <fcntl.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <unistd.h>

#include "daemon/pinning.h"

static bool refuse(struct error *error) {
    return fail(error, "the driver refuses");
}

#undef fail
#include <cmocka.h>

enum { STORE_BYTES = 4 << 20 };

static struct shard_plan shard = {.node = -1, .size = STORE_BYTES};
static struct plan plan = {.device = {{.weights = STORE_BYTES}}, .shards = 1, .shard = &shard};
static struct store *store;
static struct error error;

static sem_t permits;
static atomic_llong pinned, limit;
static atomic_int ranges, mistakes;
static atomic_bool in_pass;

/* The kernel writes to the address, and reports a fault as an error. */
static bool is_writable(void *address) {
    int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    bool written = read(zeros, address, 1) == 1;
    close(zeros);
    return written;
}

static bool register_store(void *weights, int64_t bytes, struct error *why) {
    sem_wait(&permits);
    usleep(200);
    mistakes += in_pass || weights != (char *)store->base + pinned || !is_writable(weights);
    if (pinned + bytes > limit) return refuse(why);
    ranges++;
    pinned += bytes;
    return true;
}

static void unregister_store(void *weights) {
    (void)weights;
    ranges--;
}

static struct pinning *start(int64_t planned, int64_t possible, int permit_count) {
    static const struct gpu_module driver = {.register_store = register_store, .unregister_store = unregister_store};
    plan.pinned = planned;
    limit = possible;
    pinned = 0;
    sem_init(&permits, 0, permit_count);
    assert_non_null(store = store_create(&plan, 0, &error));
    struct pinning *pinning = pinning_start(&driver, &plan, store, &error);
    assert_non_null(pinning);
    return pinning;
}

static void finish(struct pinning *pinning, int64_t expected) {
    pinning_finish(pinning);
    assert_int_equal(pinned, expected);
    for (int64_t at = 0; at < STORE_BYTES; at += pinned_range_bytes(&plan))
        assert_false(is_writable((char *)store->base + at));
    pinning_destroy(pinning);
    store_destroy(store);
    assert_int_equal(ranges, 0);
    assert_int_equal(mistakes, 0);
}

static void the_start_does_not_wait_for_the_driver(void **state) {
    (void)state;
    struct pinning *pinning = start(STORE_BYTES, STORE_BYTES, 0);
    assert_int_equal(pinned, 0);
    for (int64_t at = 0; at < STORE_BYTES; at += pinned_range_bytes(&plan)) sem_post(&permits);
    finish(pinning, STORE_BYTES);
}

static void a_daemon_that_is_never_idle_is_pinned_between_its_passes(void **state) {
    (void)state;
    struct pinning *pinning = start(STORE_BYTES, STORE_BYTES, 1000);
    for (int pass = 0; pinned < STORE_BYTES; pass++) {
        assert_true(pass < 100000);
        pinning_pause(pinning);
        in_pass = true;
        usleep(500);
        in_pass = false;
        pinning_resume(pinning);
    }
    finish(pinning, STORE_BYTES);
}

static void what_is_not_pinned_is_read_only_too(void **state) {
    (void)state;
    finish(start(STORE_BYTES, STORE_BYTES / 4, 1000), STORE_BYTES / 4);
    finish(start(STORE_BYTES / 2, STORE_BYTES, 1000), STORE_BYTES / 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_start_does_not_wait_for_the_driver),
        cmocka_unit_test(a_daemon_that_is_never_idle_is_pinned_between_its_passes),
        cmocka_unit_test(what_is_not_pinned_is_read_only_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
