/* The web page's files, which are inside the program. */
#pragma once

#include <stddef.h>

struct page_file {
    const char *path; /* as in "/" or "/chat.js" */
    const char *type; /* for Content-Type */
    const char *bytes, *end;
};

/* NULL if the page has no such file. */
const struct page_file *page_find(const char *path);
