#include "exporter/llvm/symbol_list.h"

#include "common/perf_records.h"

#include <xxhash.h>

struct listed_name {
	const char *text;
	size_t length;
	bool has_run;
};

typedef BM_VEC(struct listed_name) listed_names;

static int compare_names(const void *left, const void *right)
{
	const struct listed_name *a = left, *b = right;

	return memcmp(a->text, b->text, MIN(a->length, b->length)) ?: bm_compare_u64(a->length, b->length);
}

/* Converts a trace to the site of its target or, if that is external, of its source. */
static bool convert_to_site(struct bm_row *row, const void *)
{
	*row = (struct bm_row){ .key = { bm_is_internal(row->trace.target) ? row->trace.target
									   : row->trace.source },
				.count = row->count };
	return true;
}

static int collect_names(const struct bm_binary_profile *binary, listed_names *names, struct bm_error *err)
{
	struct bm_rows targets = {}, samples = {};
	bm_symbols symbols = {};
	int rc = bm_binary_read_rows(binary, BM_TRACES, convert_to_site, nullptr, &targets, err);

	rc = rc ?: bm_binary_read_rows(binary, BM_IPS, nullptr, nullptr, &samples, err);
	rc = rc ?: bm_symbols_read(binary->file, true, &symbols, err);
	bm_vec_each(symbol, &symbols) {
		uint64_t end = bm_add_sat(symbol->address, symbol->size);
		struct listed_name name = {
			symbol->name, bm_get_base_name_length(symbol->name, BM_SUFFIXES_COMPILER),
			bm_rows_find_range(&targets, symbol->address, end).count ||
				bm_rows_find_range(&samples, symbol->address, end).count
		};

		if (!rc && name.length && !bm_vec_push(names, name))
			rc = bm_fail_memory(err);
	}
	bm_rows_free(&targets);
	bm_rows_free(&samples);
	bm_vec_free(&symbols);
	return rc;
}

int bm_symbol_list_build(const struct bm_binary_profile *binary, const struct bm_hash_map *profiled_names,
			 bm_bytes *list, struct bm_error *err)
{
	listed_names names = {};

	/* Mapped counts have this source, also after they were saved. */
	if (binary->profile->sources & 1u << BM_SOURCE_TEXT) {
		bm_warn(binary->info_logger,
			"no symbol list is written for mapped or imported counts, so functions without counts are not cold");
		return 0;
	}

	int rc = collect_names(binary, &names, err);

	bm_vec_sort(&names, compare_names);
	for (size_t first = 0, end = 0; !rc && first < names.count; first = end) {
		const struct listed_name *name = &names.items[first];
		bool has_run = false;

		for (; end < names.count && !compare_names(name, &names.items[end]); end++)
			has_run |= names.items[end].has_run;
		if ((!has_run || bm_hash_map_get(profiled_names, XXH3_64bits(name->text, name->length))) &&
		    (!bm_vec_append(list, name->text, name->length) || !bm_vec_push(list, 0)))
			rc = bm_fail_memory(err);
	}
	bm_vec_free(&names);
	return rc;
}
