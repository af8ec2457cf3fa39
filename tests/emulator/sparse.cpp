/* Copies and fills that pass over pages which are not resident; see sparse.h. */
#include "tests/emulator/sparse.h"

#include "tests/emulator/machine.h"

#include <algorithm>
#include <sys/mman.h>
#include <unistd.h>

namespace {

class Residence {
  public:
    Residence(const void *start, size_t bytes) : first(static_cast<const char *>(start) - offset_in_page(start)) {
        bytes += offset_in_page(start);
        pages.resize((bytes + page - 1) / page);
        if (mincore(const_cast<char *>(first), bytes, pages.data()))
            emulator::fail("cannot tell which pages at %p are resident: %s", start, strerror(errno));
    }

    bool any() const {
        return memchr(pages.data(), 1, pages.size());
    }

    /* Whether any is, of at most a page's bytes. */
    bool holds(const char *start, size_t bytes) const {
        return pages[(start - first) / page] || pages[(start + bytes - 1 - first) / page];
    }

    /* Calls visit(offset, bytes) for each part of the range that is in one resident page. */
    template <typename Visit>
    void for_parts(const char *start, size_t bytes, Visit visit) const {
        for (size_t at = 0, part = 0; at < bytes; at += part) {
            part = std::min(bytes - at, page - offset_in_page(start + at));
            if (holds(start + at, 1)) visit(at, part);
        }
    }

  private:
    size_t offset_in_page(const void *address) const {
        return reinterpret_cast<uintptr_t>(address) & (page - 1);
    }

    size_t page = getpagesize();
    const char *first;
    std::vector<unsigned char> pages;
};

bool all_zero(const char *bytes, size_t count) {
    return !bytes[0] && memcmp(bytes, bytes + 1, count - 1) == 0;
}

} // namespace

void sparse_copy(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height) {
    if (!width || !height) return;
    Residence source(from, from_pitch * (height - 1) + width);
    if (!source.any()) return;
    Residence target(to, to_pitch * (height - 1) + width);
    for (size_t row = 0; row < height; row++) {
        const char *in = static_cast<const char *>(from) + row * from_pitch;
        char *out = static_cast<char *>(to) + row * to_pitch;
        source.for_parts(in, width, [&](size_t at, size_t bytes) {
            if (target.holds(out + at, bytes) || !all_zero(in + at, bytes)) memcpy(out + at, in + at, bytes);
        });
    }
}

void sparse_clear(void *memory, size_t bytes) {
    char *start = static_cast<char *>(memory);
    if (bytes) Residence(start, bytes).for_parts(start, bytes, [&](size_t at, size_t n) { memset(start + at, 0, n); });
}
