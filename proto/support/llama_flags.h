/* llama.cpp's flags, and what takes the place of each. */
#pragma once

#include <stddef.h>

struct llama_flag {
    const char *spellings; /* with a space between them */
    const char
        *option; /* kmoe's option of the same meaning, which the flag stands for in a program that has it; or NULL */
    const char *advice; /* for any other program */
};

/* NULL if the first `length` bytes of `argument` are none of llama.cpp's common flags. */
const struct llama_flag *llama_flag_find(const char *argument, size_t length);
