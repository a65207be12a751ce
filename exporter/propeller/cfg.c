#include "exporter/propeller/cfg.h"

#include "common/hash_map.h"

enum cfg_edge_kind {
	JUMP,
	CALL,
	RETURN
};

static void add_branch(const struct bm_block_map *map, const struct bm_row *branch, struct bm_rows *edges)
{
	uint32_t from = bm_block_map_find_source(map, branch->branch.source),
		 to = bm_block_map_find_target(map, branch->branch.target);

	if (to == BM_NO_BLOCK) {
		if (from != BM_NO_BLOCK)
			bm_append_row(edges, .edge = { from, to, CALL }, .count = branch->count);
		return;
	}

	uint32_t function = bm_block_map_get_function(map, to);
	const struct bm_basic_block *target = &map->blocks.items[to];
	bool is_at_start = target->start == branch->branch.target;

	if (is_at_start && to == map->functions.items[function].first) {
		bm_append_row(edges, .edge = { from, to, CALL }, .count = branch->count);
	} else if (is_at_start && from != BM_NO_BLOCK && bm_block_map_get_function(map, from) == function &&
		   !(map->blocks.items[from].flags & BM_BLOCK_RETURNS)) {
		bm_append_row(edges, .edge = { from, to, JUMP }, .count = branch->count);
	} else if (is_at_start && !(target->flags & BM_BLOCK_IS_EH_PAD) &&
		   target[-1].flags & BM_BLOCK_FALLS_THROUGH) {
		/* The call was the last instruction of the preceding block. */
		bm_append_row(edges, .edge = { from, to - 1, RETURN }, .count = branch->count);
		bm_append_row(edges, .edge = { to - 1, to, JUMP }, .count = branch->count);
	} else {
		bm_append_row(edges, .edge = { from, to, RETURN }, .count = branch->count);
	}
}

/* A block may contain several calls, so only its most frequent call and return count. in and out accumulate
 * the other edges by block. */
static void add_frequency(const struct bm_row *edge, uint64_t *in, uint64_t *out, uint64_t *frequencies)
{
	uint64_t from = edge->edge.from, to = edge->edge.to;

	if (from != BM_NO_BLOCK) {
		uint64_t leaving = edge->edge.kind == CALL ? edge->count : (out[from] += edge->count);

		frequencies[from] = MAX(frequencies[from], leaving);
	}
	if (to != BM_NO_BLOCK) {
		uint64_t entering = edge->edge.kind == RETURN ? edge->count : (in[to] += edge->count);

		frequencies[to] = MAX(frequencies[to], entering);
	}
}

/* Sets originals[b], for each block b of function, to the first block with the ID of b. Returns false if out
 * of memory. */
static bool find_originals(const struct bm_block_map *map, const struct bm_mapped_function *function,
			   uint64_t *originals)
{
	struct bm_hash_map blocks_by_id = {}; /* block index plus one */
	bool ok = true;

	for (uint32_t b = function->first; ok && b < function->first + function->count; b++) {
		uint64_t found = bm_hash_map_get(&blocks_by_id, map->blocks.items[b].id);

		originals[b] = found ? found - 1 : b;
		ok = found || bm_hash_map_put(&blocks_by_id, map->blocks.items[b].id, b + 1);
	}
	bm_hash_map_free(&blocks_by_id);
	return ok;
}

/* Moves the frequencies and jumps of clones to their originals. originals is scratch space, by block. Returns
 * false if out of memory. */
static bool merge_clones(const struct bm_bb_counts *counts, unsigned threads, uint64_t *originals,
			 struct bm_cfg *cfg)
{
	bm_vec_each(function, &counts->map.functions) {
		if (!counts->is_sampled[function - counts->map.functions.items])
			continue;
		if (!find_originals(&counts->map, function, originals))
			return false;
		for (uint32_t b = function->first; b < function->first + function->count; b++) {
			if (originals[b] == b)
				continue;
			cfg->is_clone[b] = true;
			cfg->frequencies[originals[b]] += cfg->frequencies[b];
			cfg->frequencies[b] = 0;
		}
	}
	bm_vec_each(jump, &cfg->jumps) {
		jump->edge.from = originals[jump->edge.from];
		jump->edge.to = originals[jump->edge.to];
	}
	bm_rows_combine(&cfg->jumps, threads);
	return true;
}

int bm_cfg_build(const struct bm_bb_counts *counts, unsigned threads, struct bm_cfg *cfg,
		 struct bm_error *err)
{
	const struct bm_block_map *map = &counts->map;
	struct bm_rows *edges = &cfg->jumps;
	uint64_t *scratch = calloc(2 * map->blocks.count, sizeof(*scratch));
	size_t jump_count = 0;

	*cfg = (struct bm_cfg){ .frequencies = calloc(map->blocks.count, sizeof(uint64_t)),
				.is_clone = calloc(map->blocks.count, sizeof(bool)) };
	if (!scratch || !cfg->frequencies || !cfg->is_clone ||
	    !bm_rows_init(edges, 2 * counts->branches.count + map->blocks.count) ||
	    !bm_rows_init(&cfg->calls, counts->branches.count)) {
		free(scratch);
		bm_cfg_free(cfg);
		return bm_fail_memory(err);
	}
	bm_vec_each(branch, &counts->branches)
		add_branch(map, branch, edges);
	bm_vec_each(function, &map->functions) {
		bool is_sampled = counts->is_sampled[function - map->functions.items];

		for (uint32_t b = function->first; is_sampled && b < function->first + function->count; b++)
			if (counts->blocks[b].fall_through)
				bm_append_row(edges, .edge = { b, b + 1, JUMP },
					      .count = counts->blocks[b].fall_through);
	}
	bm_rows_combine(edges, threads);
	for (size_t i = 0; i < edges->count; i++) {
		const struct bm_row row = edges->items[i];

		add_frequency(&row, scratch, scratch + map->blocks.count, cfg->frequencies);
		if (row.edge.kind == JUMP)
			edges->items[jump_count++] = row;
		else if (row.edge.kind == CALL && row.edge.from != BM_NO_BLOCK && row.edge.to != BM_NO_BLOCK)
			bm_append_row(&cfg->calls,
				      .edge = { bm_block_map_get_function(map, (uint32_t)row.edge.from),
						bm_block_map_get_function(map, (uint32_t)row.edge.to), JUMP },
				      .count = row.count);
	}
	edges->count = jump_count;
	bm_rows_combine(&cfg->calls, threads);

	bool ok = merge_clones(counts, threads, scratch, cfg);

	free(scratch);
	if (!ok)
		bm_cfg_free(cfg);
	return ok ? 0 : bm_fail_memory(err);
}

void bm_cfg_free(struct bm_cfg *cfg)
{
	bm_rows_free(&cfg->jumps);
	bm_rows_free(&cfg->calls);
	free(cfg->frequencies);
	free(cfg->is_clone);
	*cfg = (struct bm_cfg){};
}
