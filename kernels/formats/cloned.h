/* For the plain loops of this folder, which the compiler turns into vector code. */
#pragma once

/* The function, with all that it calls, is also compiled for AVX2, and chosen when the program starts. Without fused
 * multiply-adds both give the same bits. A sanitizer's runtime is not ready when that choice is made. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define CLONED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define CLONED
#endif
