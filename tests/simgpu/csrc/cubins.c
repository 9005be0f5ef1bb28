/* Finding the PTX that a cubin was assembled from. Nothing is remembered from the assembling, so it does not matter
 * which process did it, or when. */
#include "modules.h"

#include <elf.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The bytes are followed by zeros, enough to end a text and to fill an ELF header. */
char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    long length = ftell(file);
    rewind(file);
    char *data = length < 0 ? NULL : calloc(1, length + sizeof(Elf64_Ehdr));
    if (data) *size = fread(data, 1, length, file);
    fclose(file);
    return data;
}

/* ptxas puts the two tables of headers last. */
size_t cubin_size(const char *cubin) {
    const Elf64_Ehdr *elf = (const Elf64_Ehdr *)cubin;
    size_t sections = elf->e_shoff + elf->e_shnum * elf->e_shentsize, segments = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
    return sections > segments ? sections : segments;
}

static bool has_whole_sections(const char *cubin) {
    const Elf64_Ehdr *elf = (const Elf64_Ehdr *)cubin;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + elf->e_shoff), *names = &sections[elf->e_shstrndx];
    if (elf->e_shentsize != sizeof *sections || elf->e_shstrndx >= elf->e_shnum || names->sh_type != SHT_STRTAB) return false;
    for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++) {
        bool is_read = section->sh_type == SHT_PROGBITS || section == names;
        if (section->sh_name >= names->sh_size) return false;
        if (is_read && (section->sh_size > elf->e_shoff || section->sh_offset > elf->e_shoff - section->sh_size)) return false;
    }
    return true;
}

/* The driver is not told a cubin's length. Copying through a file fails, and does not crash, if it was cut short. */
char *copy_cubin(const char *data) {
    size_t size = cubin_size(data);
    int file = memfd_create("cubin", MFD_CLOEXEC);
    char *copy = size >= sizeof(Elf64_Ehdr) && write(file, data, size) == (ssize_t)size ? malloc(size) : NULL;
    bool is_whole = copy && pread(file, copy, size, 0) == (ssize_t)size && has_whole_sections(copy);
    close(file);
    if (is_whole) return copy;
    free(copy);
    return NULL;
}

/* With -lineinfo, which Triton passes, ptxas keeps its input in a section. There each line ends with a zero. */
char *ptx_in_cubin(const char *cubin) {
    const Elf64_Ehdr *elf = (const Elf64_Ehdr *)cubin;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + elf->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++) {
        if (strcmp(cubin + sections[elf->e_shstrndx].sh_offset + section->sh_name, ".nv_debug_ptx_txt")) continue;
        char *text = calloc(1, section->sh_size + 1);
        for (size_t i = 0; i < section->sh_size; i++) text[i] = cubin[section->sh_offset + i] ?: '\n';
        return text;
    }
    return NULL;
}

static void add_cubins(glob_t *found, const char *root, const char *below, const char *kernel_name) {
    enum { LONGEST_FILE_STEM = 150 }; /* where Triton cuts a name */
    char *pattern;
    if (!root || asprintf(&pattern, "%s%s/*/%.*s*.cubin", root, below, LONGEST_FILE_STEM, kernel_name) < 0) return;
    glob(pattern, found->gl_pathc ? GLOB_APPEND : 0, NULL, found);
    free(pattern);
}

/* TRITON_DISABLE_LINE_INFO, which unsloth sets, leaves that section out. The PTX is then beside the same cubin in a cache:
 * Triton's own, or the one that Inductor gives its compile workers. */
char *ptx_in_triton_cache(const char *cubin, const char *kernel_name) {
    char *ptx = NULL;
    glob_t found = {0};
    add_cubins(&found, getenv("TRITON_CACHE_DIR"), "", kernel_name);
    add_cubins(&found, getenv("TRITON_HOME") ?: getenv("HOME"), "/.triton/cache", kernel_name);
    add_cubins(&found, getenv("TORCHINDUCTOR_CACHE_DIR"), "/triton/*", kernel_name);
    add_cubins(&found, getenv("TMPDIR") ?: "/tmp", "/torchinductor_*/triton/*", kernel_name);
    for (size_t i = 0, size; i < found.gl_pathc && !ptx; i++) {
        char *path = found.gl_pathv[i], *candidate = read_file(path, &size);
        if (candidate && size == cubin_size(cubin) && !memcmp(candidate, cubin, size)) {
            strcpy(strrchr(path, '.'), ".ptx");
            ptx = read_file(path, &size);
        }
        free(candidate);
    }
    globfree(&found);
    return ptx;
}
