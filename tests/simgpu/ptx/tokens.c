/* Splitting PTX text into tokens, and taking them one by one. */
#include "reader.h"

#include <ctype.h>
#include <stdio.h>

void *make_room(void *items, int count, size_t size) {
    bool is_full = (count & (count - 1)) == 0; /* room doubles at each power of two */
    if (is_full) items = realloc(items, MAX(2 * count, 1) * size);
    memset((char *)items + count * size, 0, size);
    return items;
}

void *scrap(Reader *reader, size_t size) { return *APPEND(reader->scraps, reader->scrap_count) = calloc(1, size); }

static bool is_in_word(char c) { return isalnum((unsigned char)c) || c == '_' || c == '$' || c == '%'; }

static const char *end_of_token(const char *at) {
    if (*at == '"') return strchr(at + 1, '"') ? strchr(at + 1, '"') + 1 : at + 1;
    if (!is_in_word(*at) && *at != '.') return at + 1;
    bool is_number = isdigit((unsigned char)*at), is_decimal = false;
    for (at++;; at++) {
        if (is_number && *at == '.') is_decimal = true;
        else if (at[0] == ':' && at[1] == ':') at++;
        else if (!is_in_word(*at) && !(is_decimal && tolower(at[-1]) == 'e' && (*at == '-' || *at == '+'))) return at;
    }
}

/* The end of a comment, or of a directive that only a debugger reads. `at` itself if there is none. */
static const char *end_of_aside(const char *at) {
    bool is_line = !strncmp(at, "//", 2) || !strncmp(at, ".file", 5) || (!strncmp(at, ".loc", 4) && isspace(at[4]));
    if (is_line) return at + strcspn(at, "\n");
    const char *closing = !strncmp(at, "/*", 2) ? "*/" : !strncmp(at, ".section", 8) ? "}" : NULL;
    if (!closing) return at;
    return strstr(at, closing) ? strstr(at, closing) + strlen(closing) : at + strlen(at);
}

void split_into_tokens(Reader *reader, const char *text) {
    char *copy = scrap(reader, 2 * strlen(text) + 1);
    int line = 1;
    for (const char *at = text, *end; *at; at = end) {
        end = isspace((unsigned char)*at) ? at + 1 : *at == '/' || *at == '.' ? end_of_aside(at) : at;
        if (end == at) {
            end = end_of_token(at);
            *APPEND(reader->tokens, reader->token_count) = (Token){memcpy(copy, at, end - at), line};
            copy += end - at + 1;
        }
        for (; at < end; at++) line += *at == '\n';
    }
    *APPEND(reader->tokens, reader->token_count) = (Token){"", line};
    reader->next = reader->tokens;
}

void lack(Reader *reader, const char *what) {
    snprintf(reader->program->lacks, sizeof reader->program->lacks, "%s", !*what ? "the end of the text" : strpbrk(what, "\"\\") ? "a string" : what);
    longjmp(reader->on_lack, 1);
}

const char *take(Reader *reader) {
    if (is_at(reader, "")) lack(reader, "");
    return reader->next++->text;
}

bool accept(Reader *reader, const char *text) { return is_at(reader, text) && reader->next++; }

void expect(Reader *reader, const char *text) {
    if (!accept(reader, text)) lack(reader, reader->next->text);
}

bool is_at_number(const Reader *reader) { return isdigit((unsigned char)*reader->next->text) || is_at(reader, "-"); }

uint64_t take_number(Reader *reader, const Type *type) {
    bool is_negative = accept(reader, "-");
    if (!is_at_number(reader)) lack(reader, reader->next->text);
    const char *text = take(reader);
    char form = text[0] == '0' ? tolower(text[1]) : 0;
    if (form != 'f' && form != 'd' && !strchr(text, '.')) {
        uint64_t value = form == 'b' ? strtoull(text + 2, NULL, 2) : strtoull(text, NULL, 0);
        return is_negative ? -value : value;
    }
    const Type *written = type_named(form == 'f' ? "f32" : "f64");
    uint64_t bits = strchr(text, '.') ? float_to_bits(strtod(text, NULL), written, NEAREST_EVEN, false)
                                      : strtoull(text + 2, NULL, 16);
    bits ^= (uint64_t)is_negative << (written->bits - 1);
    if (!type || type->kind != FLOAT || type->bits < 32 || type->bits == written->bits) return bits;
    return float_to_bits(float_from_bits(bits, written), type, NEAREST_EVEN, false);
}
