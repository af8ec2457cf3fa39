/* Puts the web page's files inside the program. client/rules.mk compiles this again when one of them changes. */
#include "client/gateway/page/page.h"

#include <string.h>

#define TYPE_html "text/html; charset=utf-8"
#define TYPE_css "text/css; charset=utf-8"
#define TYPE_js "text/javascript; charset=utf-8"
#define TYPE_svg "image/svg+xml"

/* Each file of this folder, by its name and its extension. */
#define FILES(EACH)                                                                                                    \
    EACH(index, html)                                                                                                  \
    EACH(icon, svg)                                                                                                    \
    EACH(chat, css)                                                                                                    \
    EACH(live, css)                                                                                                    \
    EACH(page, css)                                                                                                    \
    EACH(api, js)                                                                                                      \
    EACH(app, js)                                                                                                      \
    EACH(blocks, js)                                                                                                   \
    EACH(chart, js)                                                                                                    \
    EACH(chat, js)                                                                                                     \
    EACH(conversations, js)                                                                                            \
    EACH(dom, js)                                                                                                      \
    EACH(format, js)                                                                                                   \
    EACH(formula, js)                                                                                                  \
    EACH(heatmap, js)                                                                                                  \
    EACH(highlight, js)                                                                                                \
    EACH(live, js)                                                                                                     \
    EACH(markdown, js)                                                                                                 \
    EACH(message, js)                                                                                                  \
    EACH(reply, js)                                                                                                    \
    EACH(scroll, js)                                                                                                   \
    EACH(settings, js)                                                                                                 \
    EACH(sidebar, js)                                                                                                  \
    EACH(spans, js)                                                                                                    \
    EACH(status, js)                                                                                                   \
    EACH(storage, js)

/* The assembler finds the file from the top of the tree, where make runs. */
#define INCLUDE(name, kind)                                                                                            \
    __asm__(".pushsection .rodata\n"                                                                                   \
            "page_" #name "_" #kind ": .incbin \"client/gateway/page/" #name "." #kind "\"\n"                          \
            "page_" #name "_" #kind "_end:\n"                                                                          \
            ".popsection");                                                                                            \
    __attribute__((visibility("hidden"))) extern const char page_##name##_##kind[], page_##name##_##kind##_end[];
FILES(INCLUDE)

#define ENTRY(name, kind) {"/" #name "." #kind, TYPE_##kind, page_##name##_##kind, page_##name##_##kind##_end},
static const struct page_file files[] = {{"/", TYPE_html, page_index_html, page_index_html_end}, FILES(ENTRY)};

const struct page_file *page_find(const char *path) {
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (!strcmp(files[i].path, path)) return &files[i];
    return NULL;
}
