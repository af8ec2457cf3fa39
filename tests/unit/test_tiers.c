/* The KV cache's tiers, under the fake model: what they restore, after a crash too, and with a disk that hangs. */
/* Marker: threads */
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/engine/kv_cache/tiers/tiers.h"
#include "proto/support/size.h"
#include "tests/unit/fake_engine.h"

enum { ROWS = sizeof *fake.cache, AMPLE_RECORDS = 1024, AGENTS = 8 };

static struct ram_tier ram;
static struct tiers *tiers;
static struct disk_tier *disk; /* or NULL */
static double disk_timeout;
static struct {
    atomic_bool holds_loads;
    int saves_to_live; /* if not 0, the process dies in the middle of this save */
    int fail_every, copies;
} faults;

static char folder[32];
static atomic_bool reads_hang, writes_hang;

static void wait_while(const atomic_bool *held) {
    while (*held) usleep(200);
}

/* The program's own definitions of these two take the place of libc's. */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int fstat(int descriptor, struct stat *status) {
    char thread[16];
    if (prctl(PR_GET_NAME, thread) == 0 && !strcmp(thread, "kmoe-kv-read")) wait_while(&reads_hang);
    return fstatat(descriptor, "", status, AT_EMPTY_PATH);
}

int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    wait_while(&writes_hang);
    return (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, 0);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void copy_part(struct record_copy *copy, void *pool, size_t bytes) {
    memcpy(copy->to_pool ? pool : copy->bytes, copy->to_pool ? copy->bytes : pool, bytes);
    copy->bytes += bytes;
}

static bool copy_record(void *context, struct record_copy copy) {
    (void)context;
    bool fails = faults.fail_every && ++faults.copies % faults.fail_every == 0;
    bool dies = !copy.to_pool && faults.saves_to_live && !--faults.saves_to_live;
    if (dies || (fails && !copy.to_pool)) memset(copy.bytes, 0x7F, sizeof(int32_t));
    if (dies) raise(SIGKILL);
    if (fails) return false;
    if (copy.to_pool) wait_while(&faults.holds_loads);
    if (copy.kind == RECORD_PAGE) {
        copy_part(&copy, fake.cache[copy.place], ROWS);
        copy_part(&copy, fake.draft_sources[copy.place], ROWS);
    } else if (copy.kind == RECORD_STATE) {
        copy_part(&copy, &fake.states[copy.place], sizeof *fake.states);
        copy_part(&copy, &fake.draft_states[copy.place], sizeof *fake.states);
    } else {
        copy_part(&copy, (copy.kind == RECORD_WINDOW ? fake.window_cache : fake.draft_windows)[copy.place], ROWS);
    }
    return true;
}

/* Every combination of these is tried. */
enum { IN_RAM = 1, WINDOWS = 2, STATES = 4, DRAFTER = 8, VARIANTS = 16 };

static const struct pool_access POOL = {{2L * ROWS, ROWS, ROWS, 2 * sizeof *fake.states}, .copy = copy_record};

static void open_ram(int records, int inherited) {
    struct ram_tier_setup setup = {records * mover_stored_bytes(ROWS), .lasting = true, .inherited = inherited};
    struct error error;
    for (int kind = 0; kind < RECORD_KINDS; kind++)
        setup.record_bytes[kind] = mover_stored_bytes(POOL.record_bytes[kind]);
    assert_true(ram_tier_open(&ram, &setup, &error));
}

/* With a pool for two conversations. */
static void start_engine(int variant, void *catalogue) {
    struct capacity capacity = {.context = CONTEXT,
                                .pages = 2 * CONTEXT / PAGE_TOKENS,
                                .chunk = 100,
                                .sequences = 3,
                                .window = variant & WINDOWS ? 50 : 0,
                                .drafter_window = variant & DRAFTER ? 70 : 0,
                                .states = variant & STATES ? 8 : 0};
    struct tiers_setup setup = {{POOL, &ram, disk, disk_timeout}, variant & IN_RAM, catalogue};
    struct error error;
    for (enum record_kind kind = 0; kind < RECORD_KINDS; kind++)
        setup.mover.pool.places[kind] = capacity_places(&capacity, kind);
    assert_non_null(tiers = tiers_create(&setup, &error));
    start_with_drafter(
        capacity, (struct engine_setup){.prefix_caching = true, .tiers = tiers, .draft_tokens = !!(variant & DRAFTER)},
        fake_drafter(variant & DRAFTER ? FAKE_EAGLE : NO_DRAFTER));
}

static void stop_engine(void) {
    finish(NULL);
    tiers_destroy(tiers);
    memset(&faults, 0, sizeof faults);
}

#define NO_TIMEOUT 1e6

static void open_disk(double timeout) {
    struct error error;
    assert_non_null(mkdtemp(strcpy(folder, "/tmp/kmoe-tiers-XXXXXX")));
    assert_non_null(disk = disk_tier_open(folder, GIB, &error));
    disk_timeout = timeout;
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void stop_all(void) {
    reads_hang = writes_hang = false;
    stop_engine();
    ram_tier_close(&ram);
    disk_tier_close(disk);
    if (disk) nftw(folder, remove_file, 4, FTW_DEPTH | FTW_PHYS);
    disk = NULL;
}

/* Only the folder is left. */
static void restart(int variant, int records) {
    engine_flush(engine);
    stop_engine();
    ram_tier_close(&ram);
    open_ram(records, -1);
    start_engine(variant, NULL);
}

static void run(struct client *client) {
    while (client->job && engine_wait(engine)) step(1);
    assert_int_equal(client->ending, ENDING_LENGTH);
}

/* Submits the conversation so far, and `added` tokens more. */
static struct job *continue_talk(struct client *client, int added, int reply) {
    static struct client before;
    before = *client;
    return submit_after(client, JOB_GENERATE, before.position + added, before.position + added + reply, &before,
                        before.position);
}

/* The agents have 150 tokens afterwards, of which two pages are full. */
static void begin_talks(struct client *agents) {
    for (int i = 0; i < AGENTS; i++) submit(&agents[i], JOB_GENERATE, 140, 150), run(&agents[i]);
}

static void eight_agents_lose_nothing_in_a_pool_for_two(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client agents[AGENTS];
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variant, NULL);
        begin_talks(agents);
        for (int turn = 0; turn < 3 * AGENTS; turn++) {
            struct client *agent = &agents[turn % AGENTS];
            int full = (agent->position - 1) / PAGE_TOKENS * PAGE_TOKENS;
            continue_talk(agent, 20, 15);
            run(agent);
            assert_int_equal(agent->usage.cached_tokens, full);
            assert_int_equal(agent->usage.accepted_tokens, agent->usage.drafted_tokens);
            assert_int_equal(agent->usage.drafted_tokens > 0, (variant & DRAFTER) != 0);
        }
        assert_int_equal(fake.gaps, 0);
    }
}

static void a_repeated_request_gets_its_tail_back_and_another_salt_nothing(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client first, again, others[AGENTS];
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variant, NULL);
        int prompt = variant % 3 ? 150 : 70;
        submit(&first, JOB_GENERATE, prompt, 200)->sampling.seeded = true;
        run(&first);
        for (char salt = 1; salt >= 0; salt--) {
            begin_talks(others);
            struct job *job = submit_after(&again, JOB_GENERATE, prompt, 200, &first, prompt);
            job->sampling.seeded = true;
            job->salt = (struct salt){salt, {salt}};
            run(&again);
            assert_int_equal(again.usage.cached_tokens, salt ? 0 : prompt - 1);
        }
    }
}

/* In the other variants the engine may wait for a single copy, so the test cannot hold the mover up. */
static void a_reply_goes_on_while_another_is_restored(void **state) {
    (void)state;
    static const int variants[] = {0, IN_RAM, WINDOWS | STATES};
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++, stop_all()) {
        static struct client agents[AGENTS], other;
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variants[i], NULL);
        begin_talks(agents);
        submit(&other, JOB_GENERATE, 10, 60);
        while (other.position == 10 && engine_wait(engine)) step(1);
        mover_flush(tiers->mover);
        faults.holds_loads = true;
        struct job *restoring = continue_talk(agents, 5, 5);
        step(3);
        assert_true(restoring->running && restoring->computed == 0 && other.position >= 14);
        faults.holds_loads = false;
        run(agents);
        run(&other);
        assert_int_equal(agents->usage.cached_tokens, 128);
    }
}

static void a_pool_in_ram_holds_nothing_twice(void **state) {
    (void)state;
    static struct client agents[AGENTS];
    for (int in_ram = 0; in_ram < 2; in_ram++, stop_all()) {
        open_ram(AMPLE_RECORDS, -1);
        start_engine(in_ram, NULL);
        begin_talks(agents);
        for (int i = 0; i < AGENTS; i++) continue_talk(&agents[i], 5, 5), run(&agents[i]);
        engine_flush(engine);
        int64_t records = mover_count(tiers->mover).ram_bytes / mover_stored_bytes(ROWS);
        assert_int_equal(records + (in_ram ? engine_statistics(engine).kept_pages : 0), 2 * AGENTS);
    }
}

/* It repeats `earlier`'s prompt, or adds to a part of its conversation. */
static void take_random_turn(struct client *agent, const struct client *earlier) {
    bool repeats = earlier->prompt && lrand48() % 3 == 0;
    memmove(agent->tokens, earlier->tokens, sizeof agent->tokens);
    agent->position = repeats ? earlier->prompt : earlier->position % 180;
    continue_talk(agent, repeats ? 0 : 1 + (int)(lrand48() % 70), 1 + (int)(lrand48() % 6))->sampling.seeded =
        lrand48() % 2;
}

/* The fake model checks every page and state that a pass reads. */
static void crowds_cancellations_failures_and_a_small_tier_change_no_token(void **state) {
    (void)state;
    int64_t restored = 0, read = 0;
    for (int round = 0; round < 3 * VARIANTS; round++, stop_all()) {
        static struct client agents[AGENTS];
        int records = round / VARIANTS == 2 ? (int)(lrand48() % 2) * 4 : 1 + (int)(lrand48() % 60);
        if (round >= VARIANTS) open_disk(round % 5 ? NO_TIMEOUT : 1e-4);
        open_ram(records, -1);
        start_engine(round % VARIANTS, NULL);
        faults.fail_every = round % 3 ? 0 : 7;
        memset(agents, 0, sizeof agents);
        for (int turn = 0; turn < 200; turn++) {
            struct client *agent = &agents[lrand48() % AGENTS];
            if (agent->job && lrand48() % 8 == 0) agent->job->cancelled = true;
            if (!agent->job) take_random_turn(agent, lrand48() % 4 ? agent : agents);
            writes_hang = reads_hang = turn % 50 > 30;
            if (lrand48() % 2 && !writes_hang) mover_flush(tiers->mover);
            if (turn % 90 == 89) engine_clear_cache(engine);
            step(1);
            assert_true(mover_count(tiers->mover).ram_bytes <= records * mover_stored_bytes(ROWS));
        }
        restored += mover_count(tiers->mover).pages_from_ram;
        read += mover_count(tiers->mover).pages_from_disk;
    }
    assert_true(restored > 100 && read > 20);
}

static void the_next_engine_adopts_the_pool_and_the_tier(void **state) {
    (void)state;
    for (int variant = IN_RAM; variant < VARIANTS; variant += 2, stop_all()) {
        static struct client agents[AGENTS];
        static struct fake_model pool;
        static struct catalogue_cell catalogue[2 * RECORD_KINDS * MAX_PAGES];
        memset(catalogue, 0, sizeof catalogue);
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variant, catalogue);
        begin_talks(agents);
        step(1);
        int descriptor = dup(ram.memory.descriptor);
        stop_all();
        pool = fake;
        open_ram(AMPLE_RECORDS, descriptor);
        close(descriptor);
        start_engine(variant, catalogue);
        fake = pool;
        assert_true(engine_statistics(engine).kept_pages >= 4);
        for (struct client *agent = agents + AGENTS; agent-- > agents;) {
            continue_talk(agent, 5, 5);
            run(agent);
            assert_int_equal(agent->usage.cached_tokens, 128);
            assert_int_equal(agent->usage.accepted_tokens, agent->usage.drafted_tokens);
            if (agent == agents + AGENTS - 1) assert_int_equal(mover_count(tiers->mover).pages_from_ram, 0);
        }
    }
}

/* The tier is full, so the save that is cut short has overwritten an older record. */
static void a_record_that_a_crash_left_half_written_is_not_used(void **state) {
    (void)state;
    enum { RECORDS = 6 };
    for (int saves = 1; saves <= 2 * AGENTS; saves++, stop_all()) {
        static struct client agents[AGENTS];
        int status;
        open_ram(RECORDS, -1);
        srand48(saves);
        pid_t child = fork();
        if (!child) {
            start_engine(0, NULL);
            faults.saves_to_live = saves;
            for (int i = 0; i < AGENTS; i++)
                submit(&agents[i], JOB_GENERATE, 140, 150), run(&agents[i]), engine_flush(engine);
            _exit(1);
        }
        assert_true(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        int descriptor = dup(ram.memory.descriptor);
        ram_tier_close(&ram);
        open_ram(AMPLE_RECORDS, descriptor);
        close(descriptor);
        assert_in_range(ram.record_bytes / mover_stored_bytes(ROWS), min64(saves - 1, RECORDS - 2),
                        min64(saves, RECORDS) - 1);
        start_engine(0, NULL);
        begin_talks(agents);
        if (saves > 2) assert_int_equal(agents[(saves - 1) / 2 - 1].usage.cached_tokens, 128);
    }
}

/* A repeatable request's tail lies in a page that its reply fills. Both are due before either is copied. */
static void the_folder_has_a_tail_and_the_page_that_it_became(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client agent;
        open_disk(NO_TIMEOUT);
        open_ram(0, -1);
        start_engine(variant, NULL);
        submit(&agent, JOB_GENERATE, 120, 130)->sampling.seeded = true;
        run(&agent);
        restart(variant, 0);
        continue_talk(&agent, 5, 15);
        run(&agent);
        assert_int_equal(agent.usage.cached_tokens, 128);
        assert_int_equal(agent.usage.accepted_tokens, agent.usage.drafted_tokens);
        assert_int_equal(fake.gaps, 0);
    }
}

static void take_turns_with_all_cached(struct client *agents) {
    for (struct client *agent = agents; agent < agents + AGENTS; agent++) {
        continue_talk(agent, 2, 2);
        run(agent);
        assert_int_equal(agent->usage.cached_tokens, 128);
    }
}

/* More is evicted than there are buffers for. */
static void with_a_ram_tier_nothing_waits_for_writes_that_hang_and_nothing_is_lost(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client agents[5][AGENTS];
        open_disk(NO_TIMEOUT);
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variant, NULL);
        writes_hang = true;
        for (int i = 0; i < 5; i++) begin_talks(agents[i]);
        take_turns_with_all_cached(agents[0]);
        writes_hang = false;
        restart(variant, 0);
        take_turns_with_all_cached(agents[3]);
    }
}

static void with_none_a_request_waits_for_them_while_replies_go_on(void **state) {
    (void)state;
    for (int variant = 0; variant <= IN_RAM; variant++, stop_all()) {
        static struct client agents[3 * AGENTS], other;
        struct client *last = agents;
        open_disk(NO_TIMEOUT);
        open_ram(0, -1);
        start_engine(variant, NULL);
        writes_hang = true;
        submit(&other, JOB_GENERATE, 2, 64)->paused = true;
        /* The mover's 32 buffers take 16 conversations, and the next two stay in the pool. */
        for (; last < agents + 18; last++) submit(last, JOB_GENERATE, 140, 142), run(last);
        submit(last, JOB_GENERATE, 250, 252);
        other.job->paused = false;
        engine_wake(engine);
        run(&other);
        assert_true(last->job && last->job->computed == 0);
        writes_hang = false;
        run(last);
        restart(variant, 0);
        take_turns_with_all_cached(last - AGENTS);
    }
}

static void writes_that_hang_hold_a_request_up_only_until_the_timeout(void **state) {
    (void)state;
    static struct client agents[AGENTS];
    open_disk(0.02);
    open_ram(0, -1);
    start_engine(IN_RAM | WINDOWS | STATES, NULL);
    writes_hang = true;
    for (int i = 0; i < 5; i++) begin_talks(agents);
    continue_talk(agents, 2, 2);
    run(agents);
    stop_all();
}

static void reads_that_hang_hold_up_no_reply_no_cancellation_and_no_request_beyond_the_timeout(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client agents[AGENTS], other;
        open_disk(NO_TIMEOUT);
        open_ram(0, -1);
        start_engine(variant, NULL);
        begin_talks(agents);
        restart(variant, 0);
        reads_hang = true;
        struct job *restoring = continue_talk(agents, 2, 2);
        submit(&other, JOB_GENERATE, 10, 20);
        run(&other);
        assert_true(restoring->running && restoring->computed == 0);
        restoring->cancelled = true;
        step(1);
        assert_int_equal(agents->ending, ENDING_CANCELLED);

        reads_hang = false;
        disk_timeout = 0.005;
        restart(variant, 0);
        reads_hang = true;
        continue_talk(agents + 1, 2, 2);
        run(agents + 1);
        assert_int_equal(agents[1].usage.cached_tokens, 0);
    }
}

static void clearing_leaves_only_running_jobs_and_writes_nothing_again(void **state) {
    (void)state;
    for (int variant = 0; variant < VARIANTS; variant++, stop_all()) {
        static struct client agents[AGENTS], other;
        open_disk(NO_TIMEOUT);
        open_ram(AMPLE_RECORDS, -1);
        start_engine(variant, NULL);
        writes_hang = true;
        begin_talks(agents);
        submit(&other, JOB_GENERATE, 10, 60);
        while (other.position == 10 && engine_wait(engine)) step(1);
        engine_clear_cache(engine);
        step(1);
        assert_true(mover_count(tiers->mover).clearing && !engine_statistics(engine).clearing);
        assert_int_equal(engine_statistics(engine).kept_pages, 0);
        writes_hang = false;
        while (mover_count(tiers->mover).clearing) usleep(200);
        assert_int_equal(ram.resident_bytes, 0);
        int64_t written = disk_tier_count(disk).written_bytes;
        run(&other);
        engine_flush(engine);
        assert_int_equal(disk_tier_count(disk).written_bytes, written);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eight_agents_lose_nothing_in_a_pool_for_two),
        cmocka_unit_test(a_repeated_request_gets_its_tail_back_and_another_salt_nothing),
        cmocka_unit_test(a_reply_goes_on_while_another_is_restored),
        cmocka_unit_test(a_pool_in_ram_holds_nothing_twice),
        cmocka_unit_test(crowds_cancellations_failures_and_a_small_tier_change_no_token),
        cmocka_unit_test(the_next_engine_adopts_the_pool_and_the_tier),
        cmocka_unit_test(a_record_that_a_crash_left_half_written_is_not_used),
        cmocka_unit_test(the_folder_has_a_tail_and_the_page_that_it_became),
        cmocka_unit_test(with_a_ram_tier_nothing_waits_for_writes_that_hang_and_nothing_is_lost),
        cmocka_unit_test(with_none_a_request_waits_for_them_while_replies_go_on),
        cmocka_unit_test(writes_that_hang_hold_a_request_up_only_until_the_timeout),
        cmocka_unit_test(reads_that_hang_hold_up_no_reply_no_cancellation_and_no_request_beyond_the_timeout),
        cmocka_unit_test(clearing_leaves_only_running_jobs_and_writes_nothing_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
