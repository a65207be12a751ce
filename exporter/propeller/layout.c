#include "exporter/propeller/layout.h"

#include "common/parallel.h"
#include "exporter/layout/call_chain_clustering.h"
#include "exporter/layout/ext_tsp.h"

struct layout_job {
	uint32_t function;
	struct bm_rows jumps; /* borrowed from the CFG */
};

struct layout_builder {
	const struct bm_block_map *map;
	struct bm_code_layout *layout;
	struct bm_chain_function *summaries;
	BM_VEC(struct layout_job) jobs;
};

/* The entry block counts as hot. So do all landing pads if one is hot, since they must share a section. */
static void select_hot_blocks(struct layout_builder *builder, size_t index)
{
	const struct bm_mapped_function *function = &builder->map->functions.items[index];
	const struct bm_basic_block *blocks = builder->map->blocks.items;
	const uint64_t *frequencies = builder->layout->cfg.frequencies;
	struct bm_chain_function *summary = &builder->summaries[index];
	uint32_t end = function->first + function->count, hot_flags = 0;

	for (uint32_t b = function->first; b < end; b++) {
		summary->weight += frequencies[b];
		hot_flags |= frequencies[b] ? blocks[b].flags & BM_BLOCK_IS_EH_PAD : 0;
	}
	summary->entries = frequencies[function->first];
	for (uint32_t b = function->first; summary->weight && b < end; b++) {
		if (builder->layout->cfg.is_clone[b])
			continue;
		if (frequencies[b] || b == function->first || blocks[b].flags & hot_flags) {
			builder->layout->blocks[function->first + builder->layout->hot_counts[index]++] = b;
			summary->size += blocks[b].size;
		}
	}
}

static int order_blocks(void *context, size_t index, struct bm_error *err)
{
	struct layout_builder *builder = context;
	const struct layout_job *job = &builder->jobs.items[index];
	const struct bm_mapped_function *function = &builder->map->functions.items[job->function];
	uint32_t count = builder->layout->hot_counts[job->function],
		 *hot = builder->layout->blocks + function->first;
	uint32_t *sizes = malloc((2 * (size_t)count + function->count) * sizeof(*sizes));
	struct bm_tsp_edge *edges = malloc(job->jumps.count * sizeof(*edges));
	bool ok = sizes && edges;

	if (ok) {
		uint32_t *order = sizes + count, *hot_index = order + count, first = function->first;

		for (uint32_t i = 0; i < count; i++) {
			hot_index[hot[i] - first] = i;
			sizes[i] = builder->map->blocks.items[hot[i]].size;
		}
		bm_vec_each(jump, &job->jumps)
			edges[jump - job->jumps.items] =
				(struct bm_tsp_edge){ hot_index[jump->edge.from - first],
						      hot_index[jump->edge.to - first], jump->count };
		ok = bm_ext_tsp_order(&(struct bm_tsp_graph){ sizes, count, edges, job->jumps.count }, order);
		memcpy(sizes, hot, count * sizeof(*hot));
		for (uint32_t i = 0; i < count; i++)
			hot[i] = sizes[order[i]];
	}
	free(sizes);
	free(edges);
	return ok ? 0 : bm_fail_memory(err);
}

static int compare_by_jump_count(const void *left, const void *right)
{
	const struct layout_job *a = left, *b = right;

	return bm_compare_u64(b->jumps.count, a->jumps.count);
}

static bool create_jobs(struct layout_builder *builder, const struct bm_bb_counts *counts,
			const struct bm_alias_table *table)
{

	for (size_t f = 0; f < builder->map->functions.count; f++) {
		const struct bm_mapped_function *function = &builder->map->functions.items[f];
		if (!counts->is_sampled[f] || !bm_layout_get_aliases(builder->map, table, f).count)
			continue;
		select_hot_blocks(builder, f);

		struct bm_rows jumps = bm_rows_find_range(&builder->layout->cfg.jumps, function->first,
							  function->first + function->count);

		if (jumps.count && !bm_vec_push(&builder->jobs, (struct layout_job){ (uint32_t)f, jumps }))
			return false;
	}
	bm_vec_sort(&builder->jobs, compare_by_jump_count);
	return true;
}

/* Ignores calls to or from a function that is not laid out. */
static bool order_functions(struct layout_builder *builder)
{
	struct bm_rows *calls = &builder->layout->cfg.calls;
	size_t kept = 0;

	bm_vec_each(call, calls)
		if (builder->summaries[call->edge.from].weight && builder->summaries[call->edge.to].weight)
			calls->items[kept++] = *call;
	calls->count = kept;
	return bm_call_chain_order(builder->summaries, builder->map->functions.count, calls,
				   builder->layout->functions, &builder->layout->function_count);
}

int bm_code_layout_build(const struct bm_bb_counts *counts, const struct bm_alias_table *table,
			 unsigned threads, struct bm_code_layout *layout, struct bm_error *err)
{
	size_t functions = counts->map.functions.count;
	struct layout_builder builder = { .map = &counts->map, .layout = layout };

	builder.summaries = calloc(functions, sizeof(*builder.summaries));
	*layout = (struct bm_code_layout){ .blocks = calloc(counts->map.blocks.count, sizeof(uint32_t)),
					   .hot_counts = calloc(functions, sizeof(uint32_t)),
					   .functions = calloc(functions, sizeof(uint32_t)) };

	bool ok = builder.summaries && layout->blocks && layout->hot_counts && layout->functions &&
		  !bm_cfg_build(counts, threads, &layout->cfg, err) && create_jobs(&builder, counts, table) &&
		  !bm_parallel_try_for(threads, builder.jobs.count, order_blocks, &builder, err) &&
		  order_functions(&builder);

	bm_vec_free(&builder.jobs);
	free(builder.summaries);
	if (!ok)
		bm_code_layout_free(layout);
	return ok ? 0 : bm_fail_memory(err);
}

void bm_code_layout_free(struct bm_code_layout *layout)
{
	bm_cfg_free(&layout->cfg);
	free(layout->blocks);
	free(layout->hot_counts);
	free(layout->functions);
	*layout = (struct bm_code_layout){};
}
