/* Puts the web page's files inside the program. client/rules.mk compiles this again when one of them changes. */
#include "client/gateway/page/page.h"

#include <string.h>

#define HTML "text/html; charset=utf-8"
#define CSS "text/css; charset=utf-8"
#define SCRIPT "text/javascript; charset=utf-8"
#define SVG "image/svg+xml"

/* FILE(symbol, name in this folder, type) */
#define FILES(FILE) FILE(index, "index.html", HTML)

/* The assembler finds the file from the top of the tree, where make runs. */
#define INCLUDE(symbol, name, type)                                                                                    \
    __asm__(".pushsection .rodata\n"                                                                                   \
            "page_" #symbol ": .incbin \"client/gateway/page/" name "\"\n"                                             \
            "page_" #symbol "_end:\n"                                                                                  \
            ".popsection");                                                                                            \
    extern const char page_##symbol[] __attribute__((visibility("hidden"))),                                           \
        page_##symbol##_end[] __attribute__((visibility("hidden")));
FILES(INCLUDE)

#define ENTRY(symbol, name, type) {"/" name, type, page_##symbol, page_##symbol##_end},
static const struct page_file files[] = {{"/", HTML, page_index, page_index_end}, FILES(ENTRY)};

const struct page_file *page_find(const char *path) {
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (!strcmp(files[i].path, path)) return &files[i];
    return NULL;
}
