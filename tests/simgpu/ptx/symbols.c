/* Names in their nested scopes, and the registers that names and constants stand for. */
#include "reader.h"

static int *bucket_of(Reader *reader, const char *name) {
    unsigned hash = 0;
    while (*name) hash = hash * 31 + *name++;
    return &reader->symbol_buckets[hash % SYMBOL_BUCKETS];
}

Symbol *declare(Reader *reader, const char *name, Role role, uint64_t value) {
    int *bucket = bucket_of(reader, name);
    Symbol *symbol = APPEND(reader->symbols, reader->symbol_count);
    *symbol = (Symbol){name, role, value, .shadowed = *bucket};
    *bucket = reader->symbol_count - 1;
    return symbol;
}

Symbol *look_up(Reader *reader, const char *name) {
    for (int index = *bucket_of(reader, name); index; index = reader->symbols[index].shadowed)
        if (!strcmp(reader->symbols[index].name, name)) return &reader->symbols[index];
    return NULL;
}

void forget_symbols(Reader *reader, int kept_count) {
    while (reader->symbol_count > kept_count) {
        const Symbol *symbol = &reader->symbols[--reader->symbol_count];
        *bucket_of(reader, symbol->name) = symbol->shadowed;
    }
}

int new_label(Reader *reader) {
    (void)APPEND(reader->labels, reader->label_count);
    return reader->label_count - 1;
}

int constant_register(Reader *reader, uint64_t bits) {
    Program *program = reader->program;
    Constant *recent = &reader->recent_constants[bits % (CONSTANT_BUCKETS - 3)];
    if (recent->bits != bits) {
        *recent = (Constant){program->register_count++, bits};
        *APPEND(program->constants, program->constant_count) = *recent;
    }
    return recent->index;
}

/* A launch with clusters is not computed, so here each block is a cluster of its own. */
static const struct { const char *name; int index; bool has_axes; } SPECIAL_REGISTERS[] = {
    {"%tid", THREAD_ID, true}, {"%ntid", BLOCK_SIZE, true}, {"%ctaid", BLOCK_ID, true}, {"%nctaid", GRID_SIZE, true},
    {"%clusterid", BLOCK_ID, true}, {"%nclusterid", GRID_SIZE, true},
    {"%cluster_ctaid", ZERO}, {"%cluster_ctarank", ZERO}, {"%cluster_nctaid", ONE}, {"%cluster_nctarank", ONE},
    {"%laneid", LANE_ID}, {"%warpid", WARP_ID}, {"%lanemask_lt", LANES_BELOW}, {"_", DISCARDED},
};

static int take_special_register(Reader *reader, const char *name) {
    int axis = accept(reader, ".x") ? 0 : accept(reader, ".y") ? 1 : accept(reader, ".z") ? 2 : 0;
    for (int i = 0; i < COUNT(SPECIAL_REGISTERS); i++)
        if (!strcmp(SPECIAL_REGISTERS[i].name, name))
            return SPECIAL_REGISTERS[i].index + (SPECIAL_REGISTERS[i].has_axes ? axis : 0);
    lack(reader, name);
}

int take_register(Reader *reader, const Type *type, Operand *operand) {
    if (is_at_number(reader)) return constant_register(reader, take_number(reader, type));
    const char *name = take(reader);
    Symbol *symbol = look_up(reader, name);
    if (!symbol) return take_special_register(reader, name);
    operand->is_local = symbol->is_local;
    if (symbol->role == ADDRESS) return constant_register(reader, symbol->value);
    if (symbol->role != REGISTER) lack(reader, "the address of code");
    if (!symbol->value) symbol->value = reader->program->register_count++;
    operand->is_predicate = symbol->is_predicate;
    return symbol->value;
}
