/* Declarations of registers, parameters and variables, and the place of each in memory. */
#include "reader.h"

#include <stdio.h>

typedef struct { const Type *type; uint32_t alignment; } Element;

static Element read_element(Reader *reader) {
    Element element = {0};
    bool is_pointer = false; /* what follows .ptr describes what it points to */
    while (reader->next->text[0] == '.') {
        const char *word = take(reader);
        if (type_named(word + 1)) {
            element.type = type_named(word + 1);
        } else if (!strcmp(word, ".align")) {
            uint32_t alignment = take_number(reader, NULL);
            if (!is_pointer) element.alignment = alignment;
        } else if (!strcmp(word, ".ptr")) {
            is_pointer = true;
        } else if (!is_pointer) {
            lack(reader, word);
        }
    }
    if (!element.type) lack(reader, reader->next->text);
    return element;
}

static uint32_t size_of(Element element) { return MAX(element.type->bits * element.type->parts / 8, 1); }

/* Reads the dimensions after a name. An array of unstated length has no bytes. */
static uint32_t read_size(Reader *reader, Element element) {
    uint32_t size = size_of(element);
    for (; accept(reader, "["); expect(reader, "]")) size *= is_at(reader, "]") ? 0 : take_number(reader, NULL);
    return size;
}

static uint32_t place(uint32_t *used_bytes, Element element, uint32_t size) {
    uint32_t alignment = MAX(element.alignment, size_of(element));
    uint32_t offset = (*used_bytes + alignment - 1) / alignment * alignment;
    *used_bytes = offset + size;
    return offset;
}

Parameter read_parameter(Reader *reader, uint32_t *used_bytes, bool is_local) {
    expect(reader, ".param");
    Element element = read_element(reader);
    const char *name = take(reader);
    uint32_t size = read_size(reader, element), offset = place(used_bytes, element, size);
    declare(reader, name, ADDRESS, offset)->is_local = is_local;
    return (Parameter){offset, size};
}

static void read_register(Reader *reader, Element element) {
    const char *name = take(reader);
    bool is_predicate = element.type->bits == 1;
    if (!accept(reader, "<")) {
        declare(reader, name, REGISTER, 0)->is_predicate = is_predicate;
        return;
    }
    int count = take_number(reader, NULL), room = strlen(name) + sizeof "2147483647";
    char *numbered = scrap(reader, (size_t)count * room);
    for (int i = 0; i < count; i++, numbered += room) {
        snprintf(numbered, room, "%s%d", name, i);
        declare(reader, numbered, REGISTER, 0)->is_predicate = is_predicate;
    }
    expect(reader, ">");
}

static void read_module_variable(Reader *reader, Element element, uint64_t window) {
    Program *program = reader->program;
    const char *name = take(reader);
    uint32_t size = read_size(reader, element), offset = place(&program->variable_bytes, element, size);
    program->variables = realloc(program->variables, program->variable_bytes + 1);
    char *at = memset(program->variables + offset, 0, size), *end = at + size;
    declare(reader, name, ADDRESS, window + offset);
    if (!accept(reader, "=")) return;
    bool is_list = accept(reader, "{");
    do {
        uint64_t bits = take_number(reader, element.type);
        if (at == end) lack(reader, "an array of unstated length");
        memcpy(at, &bits, size_of(element));
        at += size_of(element);
    } while (is_list && accept(reader, ","));
    if (is_list) expect(reader, "}");
}

static void read_variable(Reader *reader, const char *space, Element element) {
    Program *program = reader->program;
    if (!strcmp(space, ".reg")) return read_register(reader, element);
    if (!strcmp(space, ".global")) return read_module_variable(reader, element, VARIABLE_WINDOW);
    if (!strcmp(space, ".const")) return read_module_variable(reader, element, 0);
    const char *name = take(reader);
    uint32_t size = read_size(reader, element);
    bool is_local = !strcmp(space, ".local") || !strcmp(space, ".param");
    if (is_local) declare(reader, name, ADDRESS, place(&program->local_bytes, element, size))->is_local = true;
    else if (size) declare(reader, name, ADDRESS, place(&program->static_shared_bytes, element, size));
    else declare(reader, name, REGISTER, DYNAMIC_SHARED_BASE);
}

bool read_variables(Reader *reader) {
    static const char *const SPACES[] = {".reg", ".param", ".local", ".shared", ".global", ".const"};
    for (int i = 0; i < COUNT(SPACES); i++) {
        if (!accept(reader, SPACES[i])) continue;
        Element element = read_element(reader);
        do read_variable(reader, SPACES[i], element);
        while (accept(reader, ","));
        expect(reader, ";");
        return true;
    }
    return false;
}
