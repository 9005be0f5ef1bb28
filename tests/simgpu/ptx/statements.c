/* The body of a kernel or a function: its scopes, labels, instructions and calls. */
#include "reader.h"

#include <stdio.h>

enum { MOST_WORDS = 20 };

static void emit(Reader *reader, Instruction in, const Operand *operands, int count) {
    in.line = reader->next[-1].line;
    in.operand_count = count;
    in.operands = calloc(MAX(count, FEWEST_OPERANDS), sizeof *operands);
    if (count) memcpy(in.operands, operands, count * sizeof *operands);
    *APPEND(reader->program->code, reader->program->code_count) = in;
}

static void read_element(Reader *reader, const Type *type, Operand *operand) {
    if (operand->count == MOST_ELEMENTS) lack(reader, "a vector of more than eight registers");
    operand->registers[operand->count++] = take_register(reader, type, operand);
}

static void read_vector(Reader *reader, const Type *type, Operand *operand) {
    expect(reader, "{");
    do read_element(reader, type, operand);
    while (accept(reader, ","));
    expect(reader, "}");
}

static Operand read_operand(Reader *reader, const Type *type) {
    Operand operand = {.is_negated = accept(reader, "!")};
    if (is_at(reader, "{")) {
        read_vector(reader, type, &operand);
    } else if (accept(reader, "[")) {
        read_element(reader, NULL, &operand);
        if (accept(reader, "+") || is_at(reader, "-")) operand.offset = take_number(reader, NULL);
        if (accept(reader, ",")) read_vector(reader, NULL, &operand);
        expect(reader, "]");
    } else {
        do read_element(reader, type, &operand);
        while (accept(reader, "|"));
    }
    return operand;
}

static Symbol *take_symbol(Reader *reader, Role role) {
    const char *name = take(reader);
    Symbol *symbol = look_up(reader, name);
    if (!symbol || symbol->role != role) lack(reader, name);
    return symbol;
}

/* ---- Calls ---- */

static Operand address_operand(Reader *reader, uint64_t address) {
    return (Operand){{constant_register(reader, address)}, .count = 1};
}

static void emit_copy(Reader *reader, Instruction in, Operand to, Operand from, uint32_t size) {
    in.run = copy_parameter;
    emit(reader, in, (Operand[]){to, from, address_operand(reader, size)}, 3);
}

/* The arguments are copied to the callee's own parameters, and its result is copied back. */
static void read_call(Reader *reader, Instruction guarded) {
    Operand result = {0};
    if (accept(reader, "(")) {
        result = address_operand(reader, take_symbol(reader, ADDRESS)->value);
        expect(reader, ")");
        expect(reader, ",");
    }
    const Symbol *symbol = take_symbol(reader, FUNCTION);
    Function *callee = symbol->function;
    Operand *parameters = scrap(reader, (callee->parameter_count + 1) * sizeof *parameters);
    if (accept(reader, ",")) {
        expect(reader, "(");
        for (int i = 0; i < callee->parameter_count; i++, accept(reader, ",")) {
            Operand argument = address_operand(reader, take_symbol(reader, ADDRESS)->value);
            parameters[i] = address_operand(reader, callee->parameters[i].offset);
            emit_copy(reader, guarded, parameters[i], argument, callee->parameters[i].size);
        }
        expect(reader, ")");
    }
    Instruction call = guarded;
    if (!strcmp(symbol->name, "vprintf")) call.run = call_vprintf;
    if (!strcmp(symbol->name, "__assertfail")) call.run = call_assertfail;
    if (call.run) return emit(reader, call, parameters, callee->parameter_count);

    call.flow = CALL;
    call.target = callee->label;
    emit(reader, call, &(Operand){{callee->return_register}, .count = 1}, 1);
    *APPEND(reader->calls, reader->call_count) = (Call){reader->function, callee};
    if (!result.count) return;
    emit_copy(reader, guarded, result, address_operand(reader, callee->result.offset), callee->result.size);
}

static void emit_return(Reader *reader, Instruction in) {
    in.flow = reader->function ? RETURN : EXIT;
    emit(reader, in, &(Operand){{reader->function ? reader->function->return_register : ZERO}, .count = 1}, 1);
}

/* ---- Instructions and scopes ---- */

static _Noreturn void lack_mnemonic(Reader *reader, const char *const *words, int count) {
    char name[sizeof reader->program->lacks] = "";
    for (int i = 0; i < count; i++) snprintf(name + strlen(name), sizeof name - strlen(name), i ? ".%s" : "%s", words[i]);
    lack(reader, name);
}

static void read_instruction(Reader *reader) {
    Instruction in = {0};
    if (accept(reader, "@")) {
        Operand guard = read_operand(reader, NULL);
        in.guard = guard.registers[0];
        in.is_guard_negated = guard.is_negated;
    }
    const char *words[MOST_WORDS] = {take(reader)};
    int word_count = 1;
    while (reader->next->text[0] == '.' && word_count < MOST_WORDS) words[word_count++] = take(reader) + 1;
    if (!strcmp(words[0], "call")) return read_call(reader, in);
    if (!decode_mnemonic(&in, words, word_count)) lack_mnemonic(reader, words, word_count);
    if (in.flow == RETURN) return emit_return(reader, in);
    if (in.flow == BRANCH) in.target = take_symbol(reader, LABEL)->value;

    Operand operands[MOST_OPERANDS];
    int count = 0;
    const Type *source_type = in.types[1] ? in.types[1] : in.types[0];
    for (; !is_at(reader, ";"); accept(reader, ",")) {
        if (count == MOST_OPERANDS) lack_mnemonic(reader, words, word_count);
        operands[count] = read_operand(reader, source_type);
        if (operands[count++].is_local && in.space == PARAMETER) in.space = LOCAL;
    }
    emit(reader, in, operands, count);
}

/* A branch may name a label further on, so a scope's labels are declared when it opens. */
static void declare_labels(Reader *reader) {
    int depth = 0;
    for (const Token *token = reader->next; *token->text && depth >= 0; token++) {
        depth += (*token->text == '{') - (*token->text == '}');
        if (!depth && *token[1].text == ':') declare(reader, token->text, LABEL, new_label(reader));
    }
}

static void read_scope(Reader *reader) {
    int outer_symbols = reader->symbol_count;
    expect(reader, "{");
    declare_labels(reader);
    while (!accept(reader, "}")) {
        if (is_at(reader, "{")) {
            read_scope(reader);
        } else if (accept(reader, ".pragma")) {
            while (!accept(reader, ";")) take(reader);
        } else if (*reader->next->text && *reader->next[1].text == ':') {
            reader->labels[take_symbol(reader, LABEL)->value] = reader->program->code_count;
            expect(reader, ":");
        } else if (!accept(reader, ";") && !read_variables(reader)) {
            read_instruction(reader);
            expect(reader, ";");
        }
    }
    forget_symbols(reader, outer_symbols);
}

void read_body(Reader *reader) {
    read_scope(reader);
    emit_return(reader, (Instruction){0});
}
