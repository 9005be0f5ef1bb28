/* Reading a whole module, with its kernels and functions, before any of it runs. */
#include "reader.h"

static void read_kernel_limits(Reader *reader, Kernel *kernel) {
    while (!is_at(reader, "{")) {
        const char *directive = take(reader);
        uint32_t sizes[3] = {1, 1, 1};
        for (int axis = 0; axis < 3 && is_at_number(reader); axis++, accept(reader, ",")) sizes[axis] = take_number(reader, NULL);
        uint32_t product = sizes[0] * sizes[1] * sizes[2];
        if (!strcmp(directive, ".reqntid")) memcpy(kernel->required_block, sizes, sizeof sizes);
        else if (!strcmp(directive, ".maxntid")) kernel->most_threads = product;
        else if (!strcmp(directive, ".reqnctapercluster") && product > 1) lack(reader, "clusters");
    }
}

static void read_kernel(Reader *reader) {
    Program *program = reader->program;
    int outer_symbols = reader->symbol_count;
    const char *name = take(reader);
    Kernel *kernel = malloc(sizeof *kernel);
    *kernel = (Kernel){strdup(name), program, program->code_count, .next = program->kernels};
    program->kernels = kernel;
    if (accept(reader, "(")) {
        for (; !accept(reader, ")"); accept(reader, ",")) {
            Parameter parameter = read_parameter(reader, &kernel->parameter_bytes, false);
            *APPEND(kernel->parameters, kernel->parameter_count) = parameter;
        }
    }
    read_kernel_limits(reader, kernel);
    reader->function = NULL;
    read_body(reader);
    forget_symbols(reader, outer_symbols);
}

static Function *declare_function(Reader *reader) {
    const Token *name = reader->next;
    if (is_at(reader, "("))
        while (*name->text && *name++->text != ')') {}
    if (look_up(reader, name->text)) return look_up(reader, name->text)->function;
    Function *function = scrap(reader, sizeof *function);
    function->label = new_label(reader);
    function->return_register = reader->program->register_count++;
    function->frame = reader->program->local_bytes;
    return declare(reader, name->text, FUNCTION, 0)->function = function;
}

/* A prototype and its definition both come here, and lay the parameters out from the same place. */
static void read_function(Reader *reader) {
    Function *function = declare_function(reader);
    int outer_symbols = reader->symbol_count;
    uint32_t used_bytes = function->frame;
    if (accept(reader, "(")) {
        function->result = read_parameter(reader, &used_bytes, true);
        expect(reader, ")");
    }
    take(reader);
    function->parameters = scrap(reader, reader->token_count * sizeof(Parameter));
    function->parameter_count = 0;
    if (accept(reader, "("))
        for (; !accept(reader, ")"); accept(reader, ","))
            function->parameters[function->parameter_count++] = read_parameter(reader, &used_bytes, true);
    reader->program->local_bytes = MAX(reader->program->local_bytes, used_bytes);
    accept(reader, ".noreturn");
    if (!accept(reader, ";")) {
        function->has_body = true;
        reader->labels[function->label] = reader->program->code_count;
        reader->function = function;
        read_body(reader);
    }
    forget_symbols(reader, outer_symbols);
}

/* Without recursion no chain of calls is longer than their number. */
static void check_calls(Reader *reader) {
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (const Call *call = reader->calls; call < reader->calls + reader->call_count; call++) {
            int depth = call->caller ? call->caller->depth + 1 : 1;
            if (!call->callee->has_body) lack(reader, "a function of another module");
            if (depth > reader->call_count) lack(reader, "recursion");
            has_grown |= depth > call->callee->depth;
            call->callee->depth = MAX(call->callee->depth, depth);
        }
    }
}

static void read_module(Reader *reader) {
    while (!is_at(reader, "")) {
        if (accept(reader, ".version") || accept(reader, ".target") || accept(reader, ".address_size") || accept(reader, ",")) take(reader);
        else if (accept(reader, ".visible") || accept(reader, ".extern") || accept(reader, ".weak")) continue;
        else if (accept(reader, ".entry")) read_kernel(reader);
        else if (accept(reader, ".func")) read_function(reader);
        else if (!read_variables(reader)) lack(reader, reader->next->text);
    }
    check_calls(reader);
    Program *program = reader->program;
    for (Instruction *in = program->code; in < program->code + program->code_count; in++)
        if (in->flow == BRANCH || in->flow == CALL) in->target = reader->labels[in->target];
}

Program *ptx_read(const char *text) {
    Reader *reader = calloc(1, sizeof *reader);
    Program *program = reader->program = calloc(1, sizeof *program);
    program->register_count = FIXED_REGISTERS;
    (void)APPEND(reader->symbols, reader->symbol_count);
    split_into_tokens(reader, text);
    if (!setjmp(reader->on_lack)) read_module(reader);

    for (int i = 0; i < reader->scrap_count; i++) free(reader->scraps[i]);
    void *arrays[] = {reader->scraps, reader->tokens, reader->symbols, reader->labels, reader->calls, reader};
    for (int i = 0; i < COUNT(arrays); i++) free(arrays[i]);
    return program;
}

void ptx_free(Program *program) {
    for (Kernel *kernel = program->kernels, *next; kernel; kernel = next) {
        next = kernel->next;
        free(kernel->name);
        free(kernel->parameters);
        free(kernel);
    }
    for (int i = 0; i < program->code_count; i++) free(program->code[i].operands);
    free(program->code);
    free(program->constants);
    free(program->variables);
    free(program);
}

const Kernel *ptx_kernel(const Program *program, const char *name) {
    const Kernel *kernel = program->kernels;
    while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
    return kernel;
}

const char *ptx_lacks(const Program *program) { return *program->lacks ? program->lacks : NULL; }
