/* The journal of an unfinished conversion: what it is of, and how far it has come. journal.c has its format. */
#pragma once

#include "daemon/convert/stream/pipeline.h"

enum { JOURNAL_OPTIONS_BYTES = 464 };

/* Output files before `file` are whole. Past the last, the two steps that give them their names count as files. */
struct resume_point {
    int64_t file;
    struct position position;
};

struct journal {
    char *path;
    int descriptor; /* -1 while there is no file */
    uint64_t cache; /* names the page cache that writes now go to; 0 if that is not known */
    uint64_t saves;

    /* What was read. */
    enum { JOURNAL_EMPTY, JOURNAL_READ, JOURNAL_UNREADABLE } state;
    uint64_t layout; /* a digest of all output files' layouts */
    char options[JOURNAL_OPTIONS_BYTES];
    int64_t source_count;
    uint64_t *stamps;          /* [source_count] */
    struct resume_point saved; /* what is on the disk */
    struct resume_point
        cached; /* what has been written, if the page cache that it went to is still there; else `saved` */
};

/* Locks and reads the file, if there is one. Takes `path`. Call journal_close either way. */
bool journal_open(struct journal *journal, char *path, struct error *error);

/* Whether this is the very file that the work was done from, untouched. A copy is not. */
bool journal_knows_source(const struct journal *journal, const struct checkpoint *source, int file);

/* Makes the file, empty, if there is none. */
bool journal_claim(struct journal *journal, struct error *error);

/* Writes all of it, to go on from `place`, which must be on the disk. */
bool journal_begin(struct journal *journal, const struct checkpoint *source, uint64_t layout, const char *options,
                   struct resume_point place, struct error *error);

/* The output has been written up to `place`. This is cheap, and outlasts a kill. */
bool journal_note(const struct journal *journal, struct resume_point place, struct error *error);
/* The output is on the disk up to `place`. This outlasts a power cut. */
bool journal_save(struct journal *journal, struct resume_point place, struct error *error);

bool journal_remove(const struct journal *journal, struct error *error);
void journal_close(struct journal *journal);
