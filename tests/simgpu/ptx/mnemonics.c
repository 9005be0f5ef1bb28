/* From a mnemonic, such as cvt.rn.ftz.f16.f32, to its operation. A word that the operation does not list is refused. */
#include "program.h"

#include <string.h>

typedef struct { const char *word; int value; } Meaning;

#define FLAG_MEANING(name) {#name, FLAG_##name},
static const Meaning FLAGS[] = {
    EACH_FLAG(FLAG_MEANING) {"L2::cache_hint", FLAG_cache_hint}, {"scale_vec::4X", FLAG_four_scales},
    {"rni", FLAG_to_integer}, {"rzi", FLAG_to_integer}, {"rmi", FLAG_to_integer}, {"rpi", FLAG_to_integer}, {0},
};

static const Meaning ROUNDINGS[] = {
    {"rna", NEAREST_AWAY}, {"rz", TOWARD_ZERO}, {"rm", DOWNWARD}, {"rp", UPWARD},
    {"rzi", TOWARD_ZERO}, {"rmi", DOWNWARD}, {"rpi", UPWARD}, {0},
};

static const Meaning SPACES[] = {
    {"global", GLOBAL}, {"shared", SHARED}, {"shared::cta", SHARED}, {"shared::cluster", SHARED},
    {"local", LOCAL}, {"const", CONSTANT}, {"param", PARAMETER}, {"param::entry", PARAMETER}, {"param::func", LOCAL}, {0},
};

static const Meaning COMPARISONS[] = {
    {"eq", EQUAL}, {"ne", LESS | GREATER}, {"lt", LESS}, {"le", LESS | EQUAL}, {"gt", GREATER}, {"ge", GREATER | EQUAL},
    {"lo", LESS}, {"ls", LESS | EQUAL}, {"hi", GREATER}, {"hs", GREATER | EQUAL},
    {"equ", UNORDERED | EQUAL}, {"neu", UNORDERED | LESS | GREATER}, {"ltu", UNORDERED | LESS},
    {"leu", UNORDERED | LESS | EQUAL}, {"gtu", UNORDERED | GREATER}, {"geu", UNORDERED | GREATER | EQUAL},
    {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED}, {0},
};

static const Operation *const TABLES[] = {
    MOVE_OPERATIONS, INTEGER_OPERATIONS, FLOAT_OPERATIONS, MEMORY_OPERATIONS, WARP_OPERATIONS, MATRIX_OPERATIONS,
    TILE_OPERATIONS, CONTROL_OPERATIONS,
};

static int meaning_of(const char *word, const Meaning *meanings, int otherwise) {
    for (; meanings->word; meanings++)
        if (!strcmp(meanings->word, word)) return meanings->value;
    return otherwise;
}

/* The words of a list are separated by spaces or dots. */
static bool lists(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *at = list; at && (at = strstr(at, word)); at++)
        if ((at == list || strchr(" .", at[-1])) && strchr(" .", at[length])) return true;
    return false;
}

/* How a type of less than a byte is stored depends on the instruction, so an operation has to list it. */
static bool is_common_type(const char *word) { return type_named(word) && strcmp(word, "e2m1"); }

static bool takes(const Operation *operation, const Type *type, const char *const *words, int count) {
    const char *required = operation->name + strlen(words[0]);
    if (strncmp(operation->name, words[0], required - operation->name) || !strchr(".", *required)) return false;
    if (operation->domain != ANY_TYPE && (!type || (type->kind == FLOAT) != (operation->domain == FLOATS))) return false;
    int missing = 0;
    for (const char *at = required; *at; at++) missing += *at == '.';
    for (int i = 1; i < count; i++) {
        if (lists(required, words[i])) missing--;
        else if (!lists(operation->modifiers, words[i]) && !is_common_type(words[i])) return false;
    }
    return missing <= 0;
}

static void read_modifiers(Instruction *in, const char *const *words, int count) {
    int types = 0, layouts = 0;
    for (int i = 1; i < count; i++) {
        const char *word = words[i];
        const Type *type = type_named(word);
        int flag = meaning_of(word, FLAGS, -1);
        if (type && types < MOST_TYPES) in->types[types++] = type;
        if (flag >= 0) in->flags |= 1ull << flag;
        if (!strcmp(word, "col") && !layouts++) in->flags |= FLAG(a_by_column);
        if (!strcmp(word, "row") && layouts++) in->flags |= FLAG(b_by_row);
        in->rounding = meaning_of(word, ROUNDINGS, in->rounding);
        in->relations = meaning_of(word, COMPARISONS, in->relations);
        in->space = meaning_of(word, SPACES, in->space);
    }
}

bool decode_mnemonic(Instruction *in, const char *const *words, int count) {
    read_modifiers(in, words, count);
    for (int table = 0; table < COUNT(TABLES); table++) {
        for (const Operation *operation = TABLES[table]; operation->name; operation++) {
            if (operation->name[0] != words[0][0] || !takes(operation, in->types[0], words, count)) continue;
            in->run = in->rounding >= TOWARD_ZERO ? run_with_rounding : operation->run;
            in->run_rounded = operation->run;
            in->flow = operation->flow;
            return true;
        }
    }
    return false;
}
