#include "exporter/source/inline_units.h"

#include "exporter/dwarf/compile_units.h"

/* ThinLTO appends .llvm.N to the static symbols that other units use, and full LTO compiles all units into a
 * file called ld-temp.o. Returns false if out of memory. */
static bool detect_lto(const struct bm_elf *file, const bm_symbols *symbols, bool *has_lto)
{
	bm_symbols files = {};
	bool ok = bm_symbols_read_sources(file, &files);

	*has_lto = false;
	bm_vec_each(symbol, symbols)
		*has_lto = *has_lto || strstr(symbol->name, ".llvm.");
	bm_vec_each(symbol, &files)
		*has_lto = *has_lto || !strcmp(symbol->name, "ld-temp.o");
	bm_vec_free(&files);
	return ok;
}

/* Functions in several units can share an element, which is then BM_ANY_UNIT. */
static void assign_units(const struct bm_units *compile_units, const struct bm_hash_map *entries,
			 uint64_t *units)
{
	for (int pass = 0; pass < 2; pass++)
		for (size_t i = 0; i < entries->capacity; i++) {
			const struct bm_hash_map_slot *entry = &entries->slots[i];
			const struct bm_unit_range *range =
				entry->value ? bm_units_find(compile_units, entry->key) : nullptr;

			if (range && !pass)
				units[entry->value - 1] = range->unit + 1;
			else if (range && units[entry->value - 1] != range->unit + 1)
				units[entry->value - 1] = BM_ANY_UNIT;
		}
}

int bm_inline_units_read(const struct bm_binary_profile *binary, const bm_symbols *symbols,
			 const struct bm_hash_map *entries, uint64_t *units, struct bm_error *err)
{
	struct bm_units compile_units;
	bool has_lto;

	if (!detect_lto(binary->file, symbols, &has_lto))
		return bm_fail_memory(err);
	if (has_lto)
		return 0;

	int rc = bm_units_read(binary->file, binary->threads, &compile_units, err);

	if (rc)
		return rc == -ENOMEM ? rc : 0;
	assign_units(&compile_units, entries, units);
	bm_units_free(&compile_units);
	return 0;
}
