/* Words of kmoed's that kmoe looks for in its log. */
#pragma once

#define UNKNOWN_ARCHITECTURE "kmoe cannot run the architecture"
#define ONLY_A_DRAFTER "is a drafter for speculative decoding"

/* These come from a tensor's contents, which are zeros in the check before a download. */
#define ROPE_NOT_FINITE "a frequency that is not finite"
#define BAD_DRAFT_TOKEN "a token that another row has"
