/* Words of kmoed's that kmoe looks for in its log. */
#pragma once

#define UNKNOWN_ARCHITECTURE "kmoe cannot run the architecture"
#define ONLY_A_DRAFTER "is a drafter for speculative decoding"
