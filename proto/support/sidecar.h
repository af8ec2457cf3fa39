/* Which of the GGUF files in a folder or a repository are models, and which are sidecars: multimodal projectors,
 * importance matrices, and draft models for speculative decoding. */
#pragma once

/* A later one is the better candidate. */
enum gguf_role {
    GGUF_ROLE_NONE,    /* not a GGUF file, or hidden */
    GGUF_ROLE_SIDECAR, /* taken only when it is named in full */
    GGUF_ROLE_UNSURE,  /* models and sidecars both have such names, as X-imatrix.gguf and X-MTP-Q8_0.gguf */
    GGUF_ROLE_MODEL,
};

/* `path` is relative to the folder or the repository. */
enum gguf_role gguf_role_of(const char *path);
