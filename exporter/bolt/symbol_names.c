#include "exporter/bolt/symbol_names.h"

#include "common/hash_map.h"
#include "exporter/profile/counting.h"
#include "exporter/profile/parallel_writer.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <xxhash.h>

#define UNKNOWN "[unknown]"

/* Increments the count of the name, or of the pair of name and source, and sets *ordinal to it. Returns false
 * if out of memory. */
static bool count_name(struct bm_hash_map *counts, const char *name, const char *source, uint32_t *ordinal)
{
	uint64_t key = XXH3_64bits(name, strlen(name));

	key = source ? XXH3_64bits_withSeed(source, strlen(source), key) : key;
	*ordinal = (uint32_t)bm_hash_map_get(counts, key) + 1;
	return bm_hash_map_put(counts, key, *ordinal);
}

/* BOLT numbers local functions by their input addresses, which its output does not record. It keeps the order
 * of the symbol table, though, which is the link order. The source file resolves most of the remaining cases.
 */
static bool number_moved_functions(struct bm_bolt_names *names, const struct bm_bat *bat)
{
	const bm_symbols *symbols = names->disasm->symbols;
	struct bm_hash_map counts = {};
	bm_symbols sources = {};
	struct bm_rows order = {};
	size_t source_count = 0;

	names->sources = calloc(symbols->count + 1, sizeof(*names->sources));

	bool ok = names->sources && bm_symbols_read_sources(names->disasm->file, &sources) &&
		  bm_rows_init(&order, symbols->count);

	for (size_t i = 0; ok && i < symbols->count; i++) {
		const struct bm_symbol *symbol = &symbols->items[i];
		const struct bm_bat_table *table = bm_bat_find_table(bat, symbol->address);

		if (names->ordinals[i] && symbol->type == STT_FUNC &&
		    (!table || table->hot_address == table->address))
			bm_append_row(&order, .order = { symbol->table_index, 0, i });
	}
	bm_rows_combine(&order, 1);
	bm_vec_each(row, &order) {
		size_t index = row->order.index;
		const char *name = symbols->items[index].name;

		while (source_count < sources.count &&
		       sources.items[source_count].table_index < row->order.primary)
			source_count++;
		ok = ok && count_name(&counts, name, nullptr, &names->ordinals[index]);
		if (source_count && *sources.items[source_count - 1].name) {
			names->sources[index] = sources.items[source_count - 1].name;
			ok = ok && count_name(&counts, name, names->sources[index], &names->ordinals[index]);
		}
	}
	bm_rows_free(&order);
	bm_vec_free(&sources);
	bm_hash_map_free(&counts);
	return ok;
}

bool bm_bolt_names_init(struct bm_bolt_names *names, const struct bm_disasm *disasm, const struct bm_bat *bat)
{
	const bm_symbols *symbols = disasm->symbols;
	struct bm_hash_map name_counts = {};

	*names = (struct bm_bolt_names){ disasm, .ordinals = calloc(symbols->count + 1, sizeof(uint32_t)) };
	names->function_names = calloc(disasm->functions.count + 1, sizeof(*names->function_names));

	bool ok = names->ordinals && names->function_names;

	for (size_t i = 0; ok && i < symbols->count; i++)
		if (symbols->items[i].is_local && symbols->items[i].address)
			ok = count_name(&name_counts, symbols->items[i].name, nullptr, &names->ordinals[i]);
	bm_hash_map_free(&name_counts);
	ok = ok && (!bat->tables.count || number_moved_functions(names, bat));
	if (!ok)
		bm_bolt_names_free(names);
	return ok;
}

void bm_bolt_names_free(struct bm_bolt_names *names)
{
	for (size_t i = 0; names->function_names && i < names->disasm->functions.count; i++)
		free(names->function_names[i]);
	free(names->function_names);
	free(names->sources);
	free(names->ordinals);
	*names = (struct bm_bolt_names){};
}

/* Copies text to end, escaped, and returns the new end. fdata cannot escape a newline, so BOLT will not match
 * a name that has one. */
static char *append_escaped(char *end, const char *text)
{
	for (; *text; text++) {
		if (*text == ' ' || *text == '\\')
			*end++ = '\\';
		*end++ = (char)(*text == '\n' ? '?' : *text);
	}
	return end;
}

/* Returns prefix, the escaped name, "/source" (unless source is NULL) and "/ordinal" (unless ordinal is 0) as
 * a new string, or NULL if out of memory. */
static char *format_name(const char *prefix, const char *name, const char *source, uint32_t ordinal)
{
	char *text = malloc(strlen(prefix) + 2 * (strlen(name) + strlen(source ?: "")) +
			    sizeof(UNKNOWN "//4294967295"));

	if (!text)
		return nullptr;

	char *end = append_escaped(stpcpy(text, prefix), *name ? name : UNKNOWN);

	if (source)
		end = append_escaped(stpcpy(end, "/"), source);
	sprintf(end, ordinal ? "/%" PRIu32 : "%.0" PRIu32, ordinal);
	return text;
}

static char *format_symbol_name(const struct bm_bolt_names *names, size_t index)
{
	const char *name = names->disasm->symbols->items[index].name;

	return format_name(bm_starts_with(name, ".L") ? "PG" : "", name,
			   names->sources ? names->sources[index] : nullptr, names->ordinals[index]);
}

/* Returns the index of the alias that names a function in BOLT's output, given its first alias. As in
 * perf2bolt, one with a source file is preferred. BOLT's own NAME.icf.0 does not exist in the input. */
static size_t select_alias(const struct bm_bolt_names *names, size_t first)
{
	const bm_symbols *symbols = names->disasm->symbols;
	size_t selected = SIZE_MAX;

	for (size_t i = first;
	     i < symbols->count && symbols->items[i].address == symbols->items[first].address; i++) {
		if (symbols->items[i].type != STT_FUNC || bm_ends_with(symbols->items[i].name, ".icf.0"))
			continue;
		if (names->sources[i])
			return i;
		selected = MIN(selected, i);
	}
	return selected == SIZE_MAX ? first : selected;
}

static char *format_function_name(const struct bm_bolt_names *names, const struct bm_function *function)
{
	const bm_symbols *symbols = names->disasm->symbols;
	char address[24];

	if (function->is_stub)
		return format_name(*function->name == '.' ? "__BOLT_PSEUDO_" : "", function->name, nullptr,
				   0);
	if (!function->name) {
		sprintf(address, "%" PRIx64, function->start);
		return format_name("__BOLT_FDE_FUNCat", address, nullptr, 0);
	}

	size_t index = bm_vec_rank(symbols, address, function->start);

	while (symbols->items[index].name != function->name)
		index++;
	return format_symbol_name(names, names->sources ? select_alias(names, index) : index);
}

const char *bm_bolt_get_function_name(const struct bm_bolt_names *names, const struct bm_function *function)
{
	char *_Atomic *cached = &names->function_names[function - names->disasm->functions.items];
	char *name = *cached, *new_name = name ? nullptr : format_function_name(names, function);

	if (new_name && atomic_compare_exchange_strong(cached, &name, new_name))
		return new_name;
	free(new_name);
	return name;
}

static void write_location(const char *kind, const char *name, uint64_t offset, FILE *out)
{
	char text[BM_EMIT_ROW_BYTES] = " ";

	fputs_unlocked(kind, out);
	fputs_unlocked(name, out);
	fwrite_unlocked(text, 1, (size_t)(bm_emit_hex(text + 1, offset, ' ') - text), out);
}

bool bm_bolt_write_location(const struct bm_bolt_names *names, const struct bm_function *function,
			    uint64_t offset, bool is_access, FILE *out)
{
	if (!function) {
		write_location("0 ", UNKNOWN, 0, out);
		return true;
	}

	const char *name = bm_bolt_get_function_name(names, function);

	if (name)
		write_location(is_access ? "4 " : "1 ", name, offset, out);
	return name;
}

bool bm_bolt_write_data_location(const struct bm_bolt_names *names, uint64_t address, FILE *out)
{
	const bm_symbols *symbols = names->disasm->symbols;
	size_t end = bm_vec_rank(symbols, address, address + 1);

	for (size_t i = end ? bm_vec_rank(symbols, address, symbols->items[end - 1].address) : 0; i < end;
	     i++) {
		uint64_t offset = address - symbols->items[i].address;

		if (offset >= symbols->items[i].size)
			continue;

		char *name = format_symbol_name(names, i);

		if (!name)
			return false;
		write_location("4 ", name, offset, out);
		free(name);
		return true;
	}
	write_location("3 ", UNKNOWN, address, out);
	return true;
}

void bm_bolt_write_event(const char *event, const char *keyword, FILE *out)
{
	fprintf(out, "%s ", keyword);
	for (const char *c = *event ? event : "unknown"; *c; c++)
		fputc(isgraph((unsigned char)*c) ? *c : '_', out);
	fputc('\n', out);
}
