/* What DeepSeek-V4 and V4.1 have in common. */
#pragma once

#include "daemon/checkpoint/families/family.h"

/* The RoPEs that configure_deepseek_v4_attention adds. Those of entries follow. */
enum { ROPE_OF_COMPRESSING, ROPE_OF_WINDOW, ROPE_OF_FIRST_ENTRY };

extern const struct tensor_form deepseek_v4_forms[];

/* Compressed attention's heads, window, RoPE and indexer. No layer has entries yet. */
void configure_deepseek_v4_attention(const struct settings *s, struct blueprint *b);
void configure_deepseek_v4_routing(const struct settings *s, struct blueprint *b);

/* Their parts that DSpark's layers have too. The first gives the mixer no RoPE, and returns the values to rotate. */
int configure_deepseek_v4_heads(const struct settings *s, struct blueprint *b);
void configure_deepseek_v4_experts(const struct settings *s, struct blueprint *b);
