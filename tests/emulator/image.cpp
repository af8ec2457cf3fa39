/* Reads the ELF file that holds the emulator. Kernels are local symbols, which dladdr cannot name. */
#include "tests/emulator/image.h"

#include "tests/emulator/machine.h"

#include <cxxabi.h>
#include <fstream>
#include <link.h>

namespace emulator {
namespace {

template <typename T>
std::vector<T> read_table(std::ifstream &file, size_t offset, size_t count) {
    std::vector<T> table(count);
    file.seekg(offset).read(reinterpret_cast<char *>(table.data()), count * sizeof(T));
    if (!file) fail("cannot read the symbols of the emulated code");
    return table;
}

void add_symbol(Image &result, const Elf64_Sym &symbol, const std::string &name, uintptr_t base) {
    if (symbol.st_shndx == SHN_UNDEF) return;
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) result.functions[base + symbol.st_value] = name;
    if (ELF64_ST_TYPE(symbol.st_info) != STT_TLS) return;
    if (name == "dynamic_shared") result.dynamic_shared_offset = symbol.st_value;
    /* The thread-local variables of C code have plain names, and the emulator's own are in its namespace. */
    if (name.rfind("_Z", 0) == 0 && name.rfind("_ZN8emulator", 0) != 0)
        result.shared_arrays.push_back({symbol.st_value, symbol.st_size});
}

Image *read_image() {
    Dl_info info;
    link_map *object = nullptr;
    dladdr1(reinterpret_cast<void *>(read_image), &info, reinterpret_cast<void **>(&object), RTLD_DL_LINKMAP);
    std::ifstream file(*object->l_name ? object->l_name : "/proc/self/exe", std::ios::binary);
    Elf64_Ehdr header = read_table<Elf64_Ehdr>(file, 0, 1)[0];
    auto *result = new Image;
    for (const Elf64_Phdr &segment : read_table<Elf64_Phdr>(file, header.e_phoff, header.e_phnum))
        if ((segment.p_type == PT_LOAD || segment.p_type == PT_GNU_RELRO) && !(segment.p_flags & PF_W))
            result->constants.push_back({object->l_addr + segment.p_vaddr, segment.p_memsz});
    auto sections = read_table<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
    for (const Elf64_Shdr &section : sections) {
        if (section.sh_type != SHT_SYMTAB) continue;
        auto names = read_table<char>(file, sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
        for (const Elf64_Sym &symbol :
             read_table<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym)))
            add_symbol(*result, symbol, &names[symbol.st_name], object->l_addr);
    }
    if (result->functions.empty()) fail("the emulated code has no symbol table; do not strip it");
    return result;
}

} // namespace

const Image &image() {
    static const Image *const loaded = read_image();
    return *loaded;
}

std::string function_name(const void *function) {
    auto found = image().functions.find(reinterpret_cast<uintptr_t>(function));
    if (found == image().functions.end()) fail("%p is not a kernel", function);
    char *readable = abi::__cxa_demangle(found->second.c_str(), nullptr, nullptr, nullptr);
    if (!readable) return found->second;
    std::string name; /* the last word outside brackets */
    int depth = 0;
    for (const char *c = readable; *c; c++) {
        if (*c == '(' || *c == '<') depth++;
        if (depth == 0) name += *c;
        if (depth == 0 && (*c == ' ' || *c == ':')) name.clear();
        if (*c == ')' || *c == '>') depth--;
    }
    free(readable);
    return name;
}

} // namespace emulator
