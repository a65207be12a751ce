/* layout.h: the order of each function's hot blocks, and the order of the functions. Both are independent of
 * the number of threads. */
#pragma once
#include "exporter/propeller/cfg.h"
#include "exporter/propeller/function_aliases.h"

struct bm_code_layout {
	struct bm_cfg cfg; /* from which the layout was computed */
	/* The hot blocks of each function in order, starting at the index of its first block. */
	uint32_t *blocks;
	uint32_t *hot_counts; /* by function; 0 if it is not laid out */
	uint32_t *functions;  /* the hot functions, in order */
	size_t function_count;
};

/* Lays out the sampled functions that have a symbol in table. On failure layout is zeroed. */
int bm_code_layout_build(const struct bm_bb_counts *counts, const struct bm_alias_table *table,
			 unsigned threads, struct bm_code_layout *layout, struct bm_error *err);
/* Frees layout. Accepts a zeroed struct. */
void bm_code_layout_free(struct bm_code_layout *layout);

/* Returns the aliases of the function at index function in map; none if no symbol starts at its entry. */
static inline struct bm_aliases bm_layout_get_aliases(const struct bm_block_map *map,
						      const struct bm_alias_table *table, size_t function)
{
	uint64_t entry = bm_block_map_get_entry(map, function);
	struct bm_aliases aliases = bm_aliases_find(table, entry);

	return aliases.count && aliases.items->address == entry ? aliases : (struct bm_aliases){};
}
