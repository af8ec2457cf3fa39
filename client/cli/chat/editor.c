/* Reads messages from a terminal, with line editing and a history. */
#include "client/cli/chat/editor.h"

#include <errno.h>
#include <fcntl.h>
#include <histedit.h>
#include <locale.h>
#include <sys/file.h>
#include <unistd.h>
#include <wchar.h>

#include "client/cli/terminal.h"
#include "client/cli/writing.h"
#include "client/text/chat/text.h"
#include "proto/support/log.h"

#define FENCE "\"\"\""
#define PASTE_END L"\033[201~"
enum { HISTORY_ENTRIES = 1000, CONTROL_C = 3 };

struct editor {
    EditLine *line;
    History *history;
    struct path file;     /* "" if the history is not kept */
    struct array unsaved; /* the messages that the file lacks, each with its NUL */
    struct array message;
    bool continued;
    bool dropped;
    bool marks_pastes;
};

static struct editor *editor_of(EditLine *line) {
    struct editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static const char *prompt(EditLine *line) {
    return editor_of(line)->continued ? "... " : ">>> ";
}

static unsigned char drop_message(EditLine *line, int key) {
    (void)key;
    editor_of(line)->dropped = true;
    return CC_EOF;
}

static unsigned char insert_line_feed(EditLine *line, int key) {
    (void)key;
    return el_insertstr(line, "\n") ? CC_ERROR : CC_REFRESH;
}

/* A terminal brackets what is pasted, so that its line ends send nothing. */
static unsigned char insert_paste(EditLine *line, int key) {
    struct array pasted = {0};
    struct error error;
    size_t end_length = wcslen(PASTE_END);
    for (wchar_t next, last = 0; el_wgetc(line, &next) == 1; last = next) {
        if (next == CONTROL_C) return free(pasted.items), drop_message(line, key);
        /* The terminal's driver may have swapped CR and LF. */
        if ((last == '\r' && next == '\n') || (last == '\n' && next == '\r')) {
            next = 0;
            continue;
        }
        if (!array_append(&pasted, (wchar_t[]){next == '\r' ? '\n' : next, 0}, 2, sizeof next, &error)) break;
        wchar_t *end = (wchar_t *)pasted.items + --pasted.count;
        if (pasted.count < end_length || wcscmp(end - end_length, PASTE_END) != 0) continue;
        *(end - end_length) = 0;
        break;
    }
    if (pasted.items) el_winsertstr(line, pasted.items);
    free(pasted.items);
    return CC_REFRESH;
}

/* ~/.editrc may change these. */
static void bind_default_keys(EditLine *line) {
    static const char *const keys[][2] = {
        {"\\e\\r", "insert-line-feed"}, {"\\e\\n", "insert-line-feed"}, {"^I", "ed-insert"},
        {"^R", "em-inc-search-prev"},   {"^W", "ed-delete-prev-word"},  {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1;5C", "em-next-word"},   {"\\e[1;5D", "ed-prev-word"},
    };
    el_wset(line, EL_ADDFN, L"insert-line-feed", L"Start a new line", insert_line_feed);
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) el_set(line, EL_BIND, keys[i][0], keys[i][1], NULL);
}

/* These follow ~/.editrc, where "bind -e" and "bind -v" undo every binding.
 *
 * Ctrl-C is a key here. libedit misses a signal that comes between two reads, and takes one in a search for the end of
 * the input. A key would not thaw a terminal that Ctrl-S has frozen, so that is off too. */
static void bind_fixed_keys(struct editor *editor) {
    EditLine *line = editor->line;
    el_wset(line, EL_ADDFN, L"drop-message", L"Drop what has been typed", drop_message);
    el_wset(line, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
    el_set(line, EL_SETTY, "-d", "intr=", "-intr", "-ixon", NULL); /* "-intr" lasts when libedit rereads the modes */
    el_set(line, EL_BIND, "^C", "drop-message", NULL);
    el_set(line, EL_BIND, "-a", "^C", "drop-message", NULL);
    const char *mode;
    el_get(line, EL_EDITOR, &mode);
    if (!strcmp(mode, "vi")) return; /* where Esc is a key by itself, and a paste's marks would be commands */
    el_set(line, EL_BIND, "\\e^C", "drop-message", NULL);
    el_set(line, EL_BIND, "\\e[200~", "insert-paste", NULL);
    editor->marks_pastes = terminal_is(stdout);
}

struct editor *editor_open(bool remember) {
    setlocale(LC_CTYPE, "C.UTF-8"); /* as the model's text is, whatever the locale says */
    struct editor *editor = calloc(1, sizeof *editor);
    if (!editor) return NULL;
    editor->line = el_init("kmoe", stdin, stdout, stderr);
    editor->history = history_init();
    if (!editor->line || !editor->history) return editor_close(editor), NULL;
    HistEvent event;
    struct error error;
    history(editor->history, &event, H_SETSIZE, HISTORY_ENTRIES);
    history(editor->history, &event, H_SETUNIQUE, 1);
    if (remember && !state_file("history", &editor->file, &error)) {
        log_warning("%s", error.message);
        *editor->file.text = '\0';
    }
    if (*editor->file.text) history(editor->history, &event, H_LOAD, editor->file.text);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_SIGNAL, 1);
    el_set(editor->line, EL_HIST, history, editor->history);
    bind_default_keys(editor->line);
    el_source(editor->line, NULL);
    bind_fixed_keys(editor);
    return editor;
}

void editor_close(struct editor *editor) {
    if (!editor) return;
    if (editor->line) el_end(editor->line);
    if (editor->history) history_end(editor->history);
    free(editor->unsaved.items);
    free(editor->message.items);
    free(editor);
}

/* The file is read again first, since another chat may have added to it. libedit's own H_SAVE writes in place, and
 * reports no failed write. */
static bool save_history(struct editor *editor) {
    HistEvent event;
    history(editor->history, &event, H_CLEAR);
    history(editor->history, &event, H_LOAD, editor->file.text);
    const char *texts = editor->unsaved.items;
    for (size_t at = 0; at < editor->unsaved.count; at += strlen(texts + at) + 1)
        history(editor->history, &event, H_ENTER, texts + at);
    struct replacement file;
    if (!replacement_open(&file, editor->file.text, 0600)) return false;
    replacement_sweep(&file);
    return replacement_close(&file, history(editor->history, &event, H_SAVE_FP, file.stream) >= 0);
}

static void remember(struct editor *editor, const char *text) {
    struct error error;
    bool warned = editor->unsaved.count > 0;
    if (!*editor->file.text || !array_append(&editor->unsaved, text, strlen(text) + 1, 1, &error)) {
        history(editor->history, &(HistEvent){0}, H_ENTER, text);
        return;
    }
    int folder = open(path_folder(editor->file.text).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) flock(folder, LOCK_EX); /* chats take turns */
    if (save_history(editor))
        editor->unsaved.count = 0;
    else if (!warned)
        log_warning("cannot keep the history in %s: %s; each later message tries again", editor->file.text,
                    strerror(errno));
    if (folder >= 0) close(folder);
}

static bool cut_suffix(struct span *text, const char *suffix) {
    size_t length = strlen(suffix);
    bool found = text->length >= length && !memcmp(text->bytes + text->length - length, suffix, length);
    if (found) text->length -= length;
    return found;
}

static const char *read_line(struct editor *editor) {
    int count;
    editor->dropped = false;
    if (editor->marks_pastes) fputs("\033[?2004h", stdout);
    /* libedit prompts and flushes only for a terminal, and someone may be reading through tee. */
    if (!isatty(STDOUT_FILENO)) fputs(prompt(editor->line), stdout);
    fflush(stdout);
    const char *line = el_gets(editor->line, &count);
    if (editor->marks_pastes) fputs("\033[?2004l", stdout);
    if (!line) putchar('\n');
    fflush(stdout);
    return line;
}

bool editor_read(struct editor *editor, struct span *message) {
    struct error error;
    bool fenced = false;
    editor->message.count = 0;
    editor->continued = false;
    *message = span_of("");
    do {
        const char *line = read_line(editor);
        if (!line) return editor->dropped;
        struct span text = span_of(line);
        cut_suffix(&text, "\n");
        if (!editor->continued &&
            (fenced = !strncmp(line, FENCE, strlen(FENCE)) && !strstr(line + strlen(FENCE), FENCE)))
            text = span_slice(text, strlen(FENCE), text.length);
        editor->continued = fenced ? !cut_suffix(&text, FENCE) : cut_suffix(&text, "\\");
        if (!text_append(&editor->message, text, &error) ||
            !text_append(&editor->message, span_of(editor->continued && editor->message.count ? "\n" : ""), &error))
            return false;
    } while (editor->continued);
    *message = span_trim_end(text_span(&editor->message));
    ((char *)editor->message.items)[message->length] = '\0';
    if (message->length) remember(editor, message->bytes);
    return true;
}
