/* What rank 0 and a follower tell each other before they load: an offer, a share, and then an empty message for ready.
 */
#pragma once

#include "daemon/checkpoint/checkpoint.h"
#include "daemon/placement/placement.h"

extern const char handshake_version[];

/* Any version's handshake begins with that text, and has at most so many bytes. */
enum { MAX_HANDSHAKE_BYTES = 4096 };

struct model_digest {
    uint64_t form;   /* the settings that experts depend on, and each weight's shape and type */
    uint64_t values; /* a sample of each weight */
};

struct handshake {
    char version[64];
    char path[1024];
    struct model_digest model;
    struct host_offer offer;
};

struct rank_share {
    int32_t layers; /* with the MTP layer, if rank 0 keeps it */
    int32_t chunk;
    uint8_t holders[]; /* [layers][experts] */
};

bool handshake_digest(const struct checkpoint *checkpoint, const struct description *description,
                      struct model_digest *digest, struct error *error);
