#include "exporter/mapping/name_pairing.h"

#include "common/hash_map.h"
#include "exporter/elf/demangle.h"

#include <ctype.h>
#include <xxhash.h>

constexpr size_t RUST_HASH_LENGTH = 17; /* "h" and 16 hexadecimal digits */

/* The functions of each build that have one name. */
struct name_entry {
	uint32_t functions[BM_SIDE_COUNT];
	bool is_ambiguous;
};

struct name_table {
	BM_VEC(struct name_entry) entries;
	struct bm_hash_map positions;
};

static bool add_name(struct name_table *table, enum bm_side side, uint64_t name, uint32_t function)
{
	uint64_t position = bm_hash_map_get(&table->positions, name);

	if (!position || position > table->entries.count)
		return side == BM_TARGET ||
		       (bm_vec_push(&table->entries,
				    (struct name_entry){ .functions = { function, BM_NO_INDEX } }) &&
			bm_hash_map_put(&table->positions, name, table->entries.count));

	struct name_entry *entry = &table->entries.items[position - 1];

	entry->is_ambiguous |= entry->functions[side] != BM_NO_INDEX && entry->functions[side] != function;
	entry->functions[side] = function;
	return true;
}

static bool add_symbols(struct name_table *table, enum bm_side side, const struct bm_build *build,
			uint32_t function, size_t *next_symbol)
{
	const struct bm_function *entry = bm_build_get_fragment(build, function);
	const bm_symbols *symbols = build->disasm.symbols;
	bool ok = add_name(table, side, XXH3_64bits(entry->name, strlen(entry->name)), function);

	for (; *next_symbol < symbols->count && symbols->items[*next_symbol].address <= entry->start;
	     ++*next_symbol) {
		const struct bm_symbol *alias = &symbols->items[*next_symbol];

		if (alias->address == entry->start && alias->type == STT_FUNC && alias->name != entry->name)
			ok = ok &&
			     add_name(table, side, XXH3_64bits(alias->name, strlen(alias->name)), function);
	}
	return ok;
}

static bool pair_unique_names(struct bm_build *const builds[BM_SIDE_COUNT], bool uses_base_names)
{
	struct name_table table = {};
	bool ok = true;

	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		const struct bm_build *build = builds[side];
		size_t next_symbol = 0;

		for (uint32_t i = 0; ok && i < build->disasm.functions.count; i++) {
			const struct bm_fragment *fragment = &build->fragments[i];

			if (fragment->function == i && fragment->base_name && fragment->pair == BM_NO_INDEX)
				ok = uses_base_names ? add_name(&table, side, fragment->base_name, i)
						     : add_symbols(&table, side, build, i, &next_symbol);
		}
	}
	bm_vec_each(entry, &table.entries) {
		uint32_t target = entry->functions[BM_TARGET];
		struct bm_fragment *profiled = &builds[BM_PROFILED]->fragments[entry->functions[BM_PROFILED]];

		if (!entry->is_ambiguous && target != BM_NO_INDEX && profiled->pair == BM_NO_INDEX)
			profiled->pair = builds[BM_TARGET]->fragments[target].pair = target;
	}
	bm_vec_free(&table.entries);
	bm_hash_map_free(&table.positions);
	return ok;
}

bool bm_names_pair_functions(struct bm_build *const builds[BM_SIDE_COUNT])
{
	for (enum bm_side side = 0; side < BM_SIDE_COUNT; side++) {
		for (size_t i = 0; i < builds[side]->disasm.functions.count; i++) {
			builds[side]->fragments[i].pair = BM_NO_INDEX;
			builds[side]->fragments[i].short_name = 0;
			builds[side]->fragments[i].is_compared = false;
			builds[side]->fragments[i].is_selected &= side == BM_PROFILED;
		}
	}
	return pair_unique_names(builds, false) && pair_unique_names(builds, true);
}

static size_t get_word_length(const char *text)
{
	size_t length = 0;

	while (isalnum((unsigned char)text[length]) || text[length] == '_')
		length++;
	return length;
}

/* The short name consists of the words of the demangled name outside brackets, except a return type and the
 * hash of a Rust symbol. */
static bool read_demangled_words(const char *name, uint64_t *short_name, bm_tokens *tokens)
{
	int depth = 0;
	bool has_parameters = false;

	*short_name = 0;
	for (size_t length; *name; name += length ?: 1) {
		length = get_word_length(name);
		if (*name == ' ' && !depth && !has_parameters)
			*short_name = 0;
		has_parameters |= *name == '(' && !depth && *short_name;
		depth += (*name == '<' || *name == '(') - (depth && (*name == '>' || *name == ')'));
		if (!length || (*name == 'h' && length == RUST_HASH_LENGTH && !name[length]))
			continue;

		uint64_t word = XXH3_64bits(name, length);

		if (!depth && !has_parameters)
			*short_name = *short_name ? bm_hash_combine(*short_name, word) : word;
		if (tokens && !bm_vec_push(tokens, bm_make_token(BM_TOKEN_WORD, word)))
			return false;
	}
	return true;
}

bool bm_names_read_words(struct bm_build *build, uint32_t function, bm_tokens *tokens)
{
	const char *symbol = bm_build_get_fragment(build, function)->name;
	struct bm_fragment *fragment = &build->fragments[function];

	if (!symbol)
		return true;

	char *base_name = strndup(symbol, bm_get_base_name_length(symbol, BM_SUFFIXES_BUILD_SPECIFIC));
	char *name = base_name ? bm_demangle_name(base_name) : nullptr;
	bool ok = name && read_demangled_words(name, &fragment->short_name, tokens);

	fragment->short_name = fragment->short_name ?: fragment->base_name;
	free(base_name);
	free(name);
	return ok && (!tokens || bm_vec_push(tokens, bm_make_token(BM_TOKEN_NAME, fragment->short_name)));
}
