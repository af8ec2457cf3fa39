/* The KV cache's folder, with no model: its format, its limit, and all that can happen to its files. */
/* Marker: threads */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/engine/kv_cache/disk/disk_tier.h"
#include "proto/support/log.h"
#include "proto/support/size.h"
#include "tests/unit/noise.h"

#undef fail
#include <cmocka.h>

/* A record of PAGE bytes makes a file of PAGE_FILE. */
enum { BLOCK = 4096, PAGE = 10000, PAGE_FILE = 3 * BLOCK, MAX_BYTES = 1 << 16 };

static char top[32], cache_dir[64], subfolder[80];
static struct disk_tier *tier, *other;
static struct error error;

/* The program's own definitions of these two take the place of libc's. */
static _Atomic int64_t free_bytes;
static atomic_bool over_quota;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names */
int fstatvfs(int descriptor, struct statvfs *disk) {
    (void)descriptor;
    *disk = (struct statvfs){.f_frsize = 1, .f_blocks = 20 * GIB, .f_bavail = free_bytes};
    return 0;
}

int fallocate(int descriptor, int mode, off_t offset, off_t length) {
    errno = EDQUOT;
    return over_quota ? -1 : (int)syscall(SYS_fallocate, descriptor, mode, offset, length);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

#define assert_soon(condition)                                                                                         \
    for (int tries = 0; !(condition); tries++, usleep(1000)) assert_true(tries < 120000)

static struct disk_key key_of(int number) {
    return (struct disk_key){{number >> 8, [DISK_KEY_BYTES - 1] = number}};
}

struct test_path {
    char text[200];
};

static struct test_path path_in(const char *name) {
    struct test_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", subfolder, name);
    return path;
}

static struct test_path file_of(int number) {
    struct disk_key key = key_of(number);
    return path_in(record_name_of(&key).text);
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

static uint8_t byte_of(int number, int64_t at) {
    return (uint8_t)(at * 7 + (at >> 8) * 13 + number);
}

static bool move_parts(struct disk_tier *in, int number, const struct iovec *parts, int count, bool writes) {
    int64_t at = 0;
    for (int i = 0; i < count; i++)
        for (size_t j = 0; j < parts[i].iov_len; j++, at++)
            ((uint8_t *)parts[i].iov_base)[j] = writes ? byte_of(number, at) : ~byte_of(number, at);
    struct disk_transfer transfer = {key_of(number), parts, .part_count = count};
    (writes ? disk_tier_write : disk_tier_read)(in, &transfer);
    disk_tier_flush(in);
    assert_int_not_equal(transfer.state, DISK_PENDING);
    int64_t wrong = at = 0;
    for (int i = 0; transfer.state == DISK_DONE && i < count; i++)
        for (size_t j = 0; j < parts[i].iov_len; j++)
            wrong += ((uint8_t *)parts[i].iov_base)[j] != byte_of(number, at++);
    assert_int_equal(wrong, 0);
    return transfer.state == DISK_DONE;
}

static _Alignas(BLOCK) uint8_t memory[MAX_BYTES];

static bool put(struct disk_tier *in, int number) {
    return move_parts(in, number, &(struct iovec){memory, PAGE}, 1, true);
}

/* True only with the right bytes. */
static bool get(struct disk_tier *in, int number) {
    return move_parts(in, number, &(struct iovec){memory, PAGE}, 1, false);
}

static bool has(struct disk_tier *in, int number) {
    struct disk_key key = key_of(number);
    return disk_tier_has(in, &key);
}

static void touch(struct disk_tier *in, int number) {
    struct disk_key key = key_of(number);
    assert_true(disk_tier_touch(in, &key));
}

/* Bit N is set if record N has a file. */
static unsigned on_disk(void) {
    unsigned found = 0;
    for (int number = 0; number < 32; number++) found |= (unsigned)exists(file_of(number).text) << number;
    return found;
}

static bool add_bytes(void *total, const char *name, const struct record_file *file) {
    (void)name;
    *(int64_t *)total += file->bytes;
    return true;
}

/* Unfinished files count too. */
static int64_t bytes_on_disk(void) {
    int64_t total = 0;
    int folder = open(subfolder, O_RDONLY | O_CLOEXEC);
    assert_true(cache_folder_list(folder, add_bytes, &total));
    close(folder);
    return total;
}

static struct disk_tier *open_for(int pages) {
    struct disk_tier *opened = disk_tier_open(cache_dir, (int64_t)pages * PAGE_FILE, &error);
    if (!opened) fail_msg("%s", error.message);
    return opened;
}

static void reopen_for(int pages) {
    disk_tier_close(tier);
    tier = NULL;
    tier = open_for(pages);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_tree(const char *path) {
    return nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static int set_up(void **state) {
    (void)state;
    snprintf(top, sizeof top, "/tmp/kmoe-disk-tier-XXXXXX");
    if (!mkdtemp(top)) return -1;
    snprintf(cache_dir, sizeof cache_dir, "%s/new/cache", top);
    snprintf(subfolder, sizeof subfolder, "%s/kv", cache_dir);
    free_bytes = 10 * GIB;
    over_quota = false;
    tier = open_for(1000);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    disk_tier_close(tier);
    disk_tier_close(other);
    tier = other = NULL;
    return remove_tree(top);
}

/* Cuts `bytes` into parts that are aligned, unaligned or empty. Returns how many. */
static int cut(struct iovec parts[4], int64_t bytes) {
    for (int i = 0; i < 4; i++) {
        int64_t length = i == 3 ? bytes : min64(bytes, noise_below(2) ? noise_below(3) * BLOCK : noise_below(5000));
        parts[i] = (struct iovec){memory + (int64_t)i * MAX_BYTES / 4 + (noise_below(3) ? 0 : 24), length};
        bytes -= length;
    }
    return 4;
}

static void a_record_comes_back_however_its_memory_is_cut(void **state) {
    (void)state;
    static const int sizes[] = {0, 1, BLOCK - 64, BLOCK - 63, BLOCK, BLOCK + 1, 3 * BLOCK, 3 * BLOCK + 4050};
    struct iovec parts[4];
    for (int i = 0; i < 48; i++) assert_true(move_parts(tier, i, parts, cut(parts, sizes[i % 8]), true));
    reopen_for(1000);
    for (int i = 0; i < 48; i++) assert_true(move_parts(tier, i, parts, cut(parts, sizes[i % 8]), false));
    assert_int_equal(disk_tier_count(tier).read_bytes, bytes_on_disk());
    assert_false(get(tier, 48));
    assert_int_equal(disk_tier_count(tier).damaged_records, 0);
}

static void a_record_may_have_more_parts_than_a_system_call_takes(void **state) {
    (void)state;
    enum { PARTS = 1100 };
    static struct iovec parts[PARTS];
    uint8_t *large = aligned_alloc(BLOCK, (size_t)PARTS * BLOCK);
    for (int64_t i = 0; i < PARTS; i++) parts[i] = (struct iovec){large + (PARTS - 1 - i) * BLOCK, BLOCK};
    assert_true(move_parts(tier, 0, parts, PARTS, true));
    assert_true(move_parts(tier, 0, parts, PARTS, false));
    free(large);
}

static void the_file_is_as_the_manual_says(void **state) {
    (void)state;
    assert_true(put(tier, 0x1fe));
    static uint8_t expected[PAGE_FILE], found[PAGE_FILE + 1];
    uint8_t *footer = expected + PAGE_FILE - 64;
    memcpy(expected, memory, PAGE);
    footer[0] = 0x01, footer[31] = 0xfe;
    memcpy(footer + 32, (uint64_t[]){PAGE, XXH3_64bits(memory, PAGE), 1}, 24);
    memcpy(footer + 56, "kmoe-kv", 8);
    int file = open(path_in("01000000000000000000000000000000000000000000000000000000000000fe.kv").text, O_RDONLY);
    assert_int_equal(read(file, found, sizeof found), PAGE_FILE);
    close(file);
    assert_memory_equal(found, expected, PAGE_FILE);
}

static void flip(int number, off_t at) {
    uint8_t byte = 0;
    int file = open(file_of(number).text, O_RDWR | O_CLOEXEC);
    assert_int_equal(pread(file, &byte, 1, at), 1);
    byte ^= 2;
    assert_int_equal(pwrite(file, &byte, 1, at), 1);
    close(file);
}

static void a_torn_damaged_or_foreign_record_is_refused_and_can_be_written_again(void **state) {
    (void)state;
    /* In the aligned part, the copied part, and the footer's key, size, checksum, version and magic. */
    static const off_t places[] = {
        5, PAGE - 1, PAGE_FILE - 64, PAGE_FILE - 32, PAGE_FILE - 24, PAGE_FILE - 16, PAGE_FILE - 8};
    enum { FLIPPED = COUNT_OF(places), SHORT = FLIPPED, EMPTY, LONG, ZEROS, FOREIGN, PIPE, SPOILED, SOUND };
    for (int i = 0; i <= SOUND; i++) assert_true(put(tier, i));
    for (int i = 0; i < FLIPPED; i++) flip(i, places[i]);
    assert_int_equal(truncate(file_of(SHORT).text, PAGE_FILE - BLOCK), 0);
    assert_int_equal(truncate(file_of(EMPTY).text, 0), 0);
    assert_int_equal(truncate(file_of(LONG).text, PAGE_FILE + 1), 0);
    assert_int_equal(truncate(file_of(ZEROS).text, 0) | truncate(file_of(ZEROS).text, PAGE_FILE), 0);
    assert_int_equal(rename(file_of(SPOILED).text, file_of(FOREIGN).text), 0);
    assert_int_equal(unlink(file_of(PIPE).text) | mkfifo(file_of(PIPE).text, 0600), 0);
    reopen_for(1000);
    for (int i = 0; i < SPOILED; i++) {
        assert_false(get(tier, i));
        assert_false(has(tier, i));
        assert_true(put(tier, i));
    }
    assert_int_equal(disk_tier_count(tier).damaged_records, SPOILED);
    reopen_for(1000);
    for (int i = 0; i <= SOUND; i++) assert_int_equal(get(tier, i), i != SPOILED);
    assert_false(move_parts(tier, SOUND, &(struct iovec){memory, PAGE - 1}, 1, false));
    assert_soon(!exists(file_of(SOUND).text));
}

static void the_least_recently_used_go_first_in_a_later_daemon_too(void **state) {
    (void)state;
    reopen_for(4);
    for (int i = 0; i < 4; i++) assert_true(put(tier, i));
    touch(tier, 0);
    assert_true(put(tier, 4));
    assert_int_equal(on_disk(), 0x1d);
    assert_true(put(tier, 2));
    assert_int_equal(disk_tier_count(tier).written_bytes, 5 * PAGE_FILE);
    touch(tier, 0);
    static const unsigned left[] = {[3] = 0x15, [2] = 0x05, [1] = 0x01};
    for (int pages = 3; pages; pages--) {
        reopen_for(pages);
        assert_int_equal(on_disk(), left[pages]);
    }
    assert_false(move_parts(tier, 9, &(struct iovec){memory, PAGE_FILE}, 1, true));
    assert_true(get(tier, 0));
}

static void count_wake(void *count) {
    ++*(int *)count;
}

/* They all write the same bytes. */
static void queue_writes(struct disk_tier *in, struct disk_transfer *transfers, int count) {
    static const struct iovec part = {memory, PAGE};
    for (int i = 0; i < count; i++) {
        transfers[i] = (struct disk_transfer){key_of(i), &part, .part_count = 1};
        disk_tier_write(in, &transfers[i]);
    }
}

static void closing_finishes_the_queue_even_if_the_limit_holds_few_of_it(void **state) {
    (void)state;
    for (int pages = 3; pages <= 30; pages += 27) {
        reopen_for(pages);
        struct disk_transfer transfers[30];
        int wakes = 0;
        disk_tier_set_wake(tier, count_wake, &wakes);
        queue_writes(tier, transfers, 30);
        reopen_for(1000);
        for (int i = 0; i < 30; i++) assert_int_equal(transfers[i].state, DISK_DONE);
        assert_int_equal(wakes, 30);
        assert_int_equal(bytes_on_disk(), pages * PAGE_FILE);
    }
}

static void on_a_full_disk_new_records_take_the_place_of_old_ones(void **state) {
    (void)state;
    free_bytes = GIB; /* the twentieth that is left free */
    assert_false(put(tier, 0));
    free_bytes = GIB + PAGE_FILE;
    for (int i = 0; i < 3; i++) assert_true(put(tier, i));
    free_bytes = 0;
    assert_true(put(tier, 3));
    assert_int_equal(on_disk(), 0xe);

    free_bytes = 10 * GIB;
    over_quota = true;
    assert_false(put(tier, 4));
    assert_false(has(tier, 4));
    assert_int_equal(bytes_on_disk(), 2 * PAGE_FILE);
    over_quota = false;
    assert_true(put(tier, 4) && get(tier, 4) && get(tier, 2));
    assert_int_equal(disk_tier_count(tier).failed_writes, 2);
}

static void a_write_that_fails_halfway_leaves_nothing(void **state) {
    (void)state;
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){BLOCK, before.rlim_max});
    struct disk_transfer transfer;
    queue_writes(tier, &transfer, 1);
    disk_tier_flush(tier);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(transfer.state, DISK_FAILED);
    assert_false(has(tier, 0));
    assert_int_equal(bytes_on_disk(), 0);
}

static int64_t mtime_of(int number) {
    struct stat status;
    assert_int_equal(stat(file_of(number).text, &status), 0);
    return status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
}

static void two_daemons_share_the_records_their_order_and_the_limit(void **state) {
    (void)state;
    reopen_for(3);
    other = open_for(3);
    for (int i = 0; i < 3; i++) assert_true(put(tier, i));
    touch(tier, 0);
    assert_soon(mtime_of(0) > mtime_of(2));
    assert_soon(has(other, 2));
    assert_true(get(other, 2) && put(other, 3));
    assert_int_equal(__builtin_popcount(on_disk()), 3);
    assert_true(exists(file_of(0).text));
    assert_soon(has(tier, 3) && disk_tier_count(tier).records == 3);

    struct disk_transfer transfers[2][40];
    queue_writes(tier, transfers[0], 40);
    queue_writes(other, transfers[1], 40);
    disk_tier_flush(tier);
    disk_tier_flush(other);
    for (int i = 0; i < 80; i++) assert_int_equal(transfers[i / 40][i % 40].state, DISK_DONE);
    assert_soon(bytes_on_disk() <= (int64_t)3 * PAGE_FILE && disk_tier_count(tier).bytes == bytes_on_disk() &&
                disk_tier_count(other).bytes == bytes_on_disk());
}

static void the_folder_may_be_removed_while_it_is_in_use(void **state) {
    (void)state;
    assert_true(put(tier, 0));
    assert_int_equal(remove_tree(cache_dir), 0);
    assert_false(get(tier, 0));
    assert_true(put(tier, 1) && get(tier, 1));
    assert_int_equal(disk_tier_count(tier).bytes, PAGE_FILE);
    assert_int_equal(unlink(file_of(1).text), 0);
    assert_soon(!has(tier, 1));
}

static void a_start_removes_only_the_unfinished_files_of_dead_daemons(void **state) {
    (void)state;
    struct disk_key key = key_of(0);
    struct test_path paths[] = {path_in(record_partial_name(&key, 1).text), path_in(record_partial_name(&key, 2).text),
                                path_in("notes.kv")};
    int files[3];
    for (int i = 0; i < 3; i++) files[i] = open(paths[i].text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(flock(files[1], LOCK_EX), 0);
    reopen_for(1);
    for (int i = 0; i < 3; i++) assert_int_equal(exists(paths[i].text), i != 0);
    for (int i = 0; i < 3; i++) close(files[i]);
    assert_false(has(tier, 0));
}

static mode_t mode_of(const char *path) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_mode & 0777;
}

static void assert_refused(const char *folder, const char *words) {
    assert_null(other = disk_tier_open(folder, GIB, &error));
    if (!strstr(error.message, words)) fail_msg("no \"%s\" in: %s", words, error.message);
}

static void the_folder_is_private(void **state) {
    (void)state;
    assert_true(put(tier, 0));
    assert_int_equal(mode_of(cache_dir), 0700);
    assert_int_equal(mode_of(file_of(0).text), 0600);
    assert_int_equal(chmod(cache_dir, 0755) | chmod(subfolder, 0777), 0);
    reopen_for(1);
    assert_int_equal(mode_of(cache_dir), 0755);
    assert_int_equal(mode_of(subfolder), 0700);

    assert_refused(file_of(0).text, "Not a directory");
    if (chown(subfolder, geteuid() + 1, -1) == 0) assert_refused(cache_dir, "belongs to another user");
    assert_int_equal(remove_tree(subfolder) | symlink(top, subfolder), 0);
    assert_refused(cache_dir, "is a symbolic link");
}

#define FOLDER_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_record_comes_back_however_its_memory_is_cut),
        FOLDER_TEST(a_record_may_have_more_parts_than_a_system_call_takes),
        FOLDER_TEST(the_file_is_as_the_manual_says),
        FOLDER_TEST(a_torn_damaged_or_foreign_record_is_refused_and_can_be_written_again),
        FOLDER_TEST(the_least_recently_used_go_first_in_a_later_daemon_too),
        FOLDER_TEST(closing_finishes_the_queue_even_if_the_limit_holds_few_of_it),
        FOLDER_TEST(on_a_full_disk_new_records_take_the_place_of_old_ones),
        FOLDER_TEST(a_write_that_fails_halfway_leaves_nothing),
        FOLDER_TEST(two_daemons_share_the_records_their_order_and_the_limit),
        FOLDER_TEST(the_folder_may_be_removed_while_it_is_in_use),
        FOLDER_TEST(a_start_removes_only_the_unfinished_files_of_dead_daemons),
        FOLDER_TEST(the_folder_is_private),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
