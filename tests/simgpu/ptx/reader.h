/* What the parts that read PTX text share. */
#ifndef SIMGPU_READER_H
#define SIMGPU_READER_H

#include "program.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

/* A name, a number, a string, a mark, or a word that begins with a dot. The last token is empty. */
typedef struct { const char *text; int line; } Token;

/* Functions have no stack: each has registers and local memory of its own, so recursion is refused. */
typedef struct Function {
    int label, return_register, depth;
    uint32_t frame;                /* where its parameters begin in local memory */
    Parameter *parameters, result;
    int parameter_count;
    bool has_body;
} Function;

typedef enum { REGISTER, ADDRESS, LABEL, FUNCTION } Role;

typedef struct {
    const char *name;
    Role role;
    uint64_t value; /* a register's index, which is zero until it is used; an address; a label's number */
    bool is_predicate, is_local;
    int shadowed; /* the symbol that was first in its bucket before */
    Function *function;
} Symbol;

typedef struct { Function *caller, *callee; } Call;

enum { SYMBOL_BUCKETS = 4096, CONSTANT_BUCKETS = 1024 };

typedef struct {
    Program *program;
    Token *tokens, *next;
    Symbol *symbols; /* innermost last; the first is unused */
    int *labels;     /* the instruction at each label */
    Call *calls;
    void **scraps; /* freed when reading ends */
    int token_count, symbol_count, label_count, call_count, scrap_count;
    int symbol_buckets[SYMBOL_BUCKETS];
    Constant recent_constants[CONSTANT_BUCKETS];
    Function *function; /* the one being read; NULL in a kernel */
    jmp_buf on_lack;
} Reader;

/* Adds a zeroed item to a growing array, and gives its address. */
#define APPEND(items, count) ((items) = make_room(items, count, sizeof *(items)), &(items)[(count)++])
void *make_room(void *items, int count, size_t size);

/* tokens.c */
void split_into_tokens(Reader *reader, const char *text);
void *scrap(Reader *reader, size_t size);
const char *take(Reader *reader);
bool accept(Reader *reader, const char *text);
void expect(Reader *reader, const char *text);
bool is_at_number(const Reader *reader);
uint64_t take_number(Reader *reader, const Type *type); /* a floating-point literal becomes bits of this type */
_Noreturn void lack(Reader *reader, const char *what);
static inline bool is_at(const Reader *reader, const char *text) { return !strcmp(reader->next->text, text); }

/* symbols.c */
Symbol *declare(Reader *reader, const char *name, Role role, uint64_t value);
Symbol *look_up(Reader *reader, const char *name);
void forget_symbols(Reader *reader, int kept_count);
int new_label(Reader *reader);
int constant_register(Reader *reader, uint64_t bits);
int take_register(Reader *reader, const Type *type, Operand *operand); /* or a constant, or a variable's address */

/* variables.c */
bool read_variables(Reader *reader); /* false if no declaration starts here */
Parameter read_parameter(Reader *reader, uint32_t *used_bytes, bool is_local);

/* statements.c */
void read_body(Reader *reader);

#endif
