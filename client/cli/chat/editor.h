/* Reads messages from a terminal, with line editing and a history. */
#pragma once

#include "client/text/span.h"

struct editor;

/* NULL if memory is short. With `remember`, the history is kept in the state folder. */
struct editor *editor_open(bool remember);
void editor_close(struct editor *editor);

/* The next message, which lasts until the next call. It is empty after Ctrl-C. False at the end of the input, and when
 * a signal breaks the read, as Ctrl-C does where there is no editing. */
bool editor_read(struct editor *editor, struct span *message);
