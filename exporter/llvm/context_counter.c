#include "exporter/llvm/context_counter.h"

#include "exporter/llvm/context_nodes.h"

struct context_counting {
	struct bm_profile_tree *tree;
	struct bm_context_nodes nodes;
	struct bm_hash_map valid_ranges; /* maps the hash of a range to 1 + the index of its first site */

	/* The state of the current context. */
	uint64_t *site_counts;
	BM_VEC(size_t) counted_sites;
	struct bm_hash_map line_counts; /* maps the hash of a node and a location to its highest count */
};

static uint64_t hash_pair(uint64_t first, uint64_t second)
{
	return bm_hash_u64(first) + second;
}

static void add_to_location(struct bm_profile_tree *tree, uint32_t node, uint64_t location, uint64_t count)
{
	bm_tree_add_count(tree, node, location, BM_RECORD_COUNT, count);
	bm_add_count(&tree->nodes.items[node].total, count);
}

/* Adds count calls of node to its call site. */
static void add_to_caller(struct bm_profile_tree *tree, uint32_t node, uint64_t count)
{
	const struct bm_tree_node *callee = &tree->nodes.items[node];

	if (node == BM_TREE_ROOT || callee->parent == BM_TREE_ROOT)
		return;
	add_to_location(tree, callee->parent, callee->call_location, count);
	bm_tree_add_count(tree, callee->parent, callee->call_location, callee->name, count);
}

static void count_probe(struct bm_profile_tree *tree, uint32_t node, const struct bm_code_site *site,
			uint64_t count)
{
	add_to_location(tree, node, site->location, count);
	if (!bm_code_is_entry_probe(site))
		return;
	bm_add_count(&tree->nodes.items[node].entry_count, count);
	if (tree->map->frames.items[site->frame].parent != BM_LLVM_NONE)
		add_to_caller(tree, node, count);
}

/* A line has the count of its most frequent instruction. */
static void count_instruction(struct context_counting *counting, uint32_t node,
			      const struct bm_code_site *site, uint64_t count)
{
	uint64_t key = hash_pair(node, site->location),
		 previous = bm_hash_map_get(&counting->line_counts, key),
		 line_count = bm_multiply_sat(count, site->factor);

	bm_add_count(&counting->tree->nodes.items[node].total, count);
	if (line_count <= previous)
		return;
	bm_tree_add_count(counting->tree, node, site->location, BM_RECORD_COUNT, line_count - previous);
	counting->tree->has_failed |= !bm_hash_map_put(&counting->line_counts, key, line_count);
}

/* Sums the ranges for each site. A call probe is counted from its branches instead. */
static void add_range(struct context_counting *counting, const struct bm_row *range)
{
	const struct bm_llvm_code_map *map = counting->tree->map;
	uint64_t position = bm_hash_map_get(&counting->valid_ranges,
					    hash_pair(range->context_range.start, range->context_range.end));

	if (!position || !range->count)
		return;
	for (size_t i = position - 1;
	     i < map->sites.count && map->sites.items[i].address <= range->context_range.end; i++) {
		if (map->has_probes && map->sites.items[i].is_call)
			continue;
		if (!counting->site_counts[i])
			counting->counted_sites.items[counting->counted_sites.count++] = i;
		bm_add_count(&counting->site_counts[i], range->count);
	}
}

/* Adds the counted sites to their nodes in context, and resets the state of the context. */
static void flush_sites(struct context_counting *counting, uint32_t context)
{
	const struct bm_llvm_code_map *map = counting->tree->map;
	uint32_t previous_frame = BM_LLVM_NONE;

	bm_vec_each(index, &counting->counted_sites) {
		const struct bm_code_site *site = &map->sites.items[*index];
		uint32_t node = bm_context_nodes_add_site(&counting->nodes, context, site);

		if (site->frame != previous_frame)
			bm_tree_add_count(counting->tree, node, site->frame, BM_RECORD_FRAME, 0);
		previous_frame = site->frame;
		if (map->has_probes)
			count_probe(counting->tree, node, site, counting->site_counts[*index]);
		else
			count_instruction(counting, node, site, counting->site_counts[*index]);
		counting->site_counts[*index] = 0;
	}
	counting->counted_sites.count = 0;
	bm_hash_map_free(&counting->line_counts);
}

static void count_branch(struct context_counting *counting, const struct bm_row *branch)
{
	struct bm_profile_tree *tree = counting->tree;
	uint64_t source = branch->context_branch.source;
	uint32_t callee = bm_code_map_get_callee(tree->map, branch->context_branch.target);
	struct bm_tree_call call = { BM_TREE_ROOT, 0 };

	if (!branch->count || (callee == BM_LLVM_NONE && !tree->map->has_probes))
		return;

	const struct bm_code_site *site =
		bm_is_internal(source) ? bm_code_map_find_call(tree->map, source) : nullptr;

	if (site)
		call = (struct bm_tree_call){ bm_context_nodes_add_site(
						      &counting->nodes,
						      (uint32_t)branch->context_branch.context, site),
					      site->location };
	/* llvm-profgen gives such a probe a count of 0, which can make its block cold. */
	if (callee == BM_LLVM_NONE) {
		if (site)
			bm_tree_add_count(tree, call.node, call.location, BM_RECORD_EXTERNAL, 0);
		return;
	}
	if (site)
		bm_tree_add_count(tree, call.node, call.location, callee, branch->count);
	if (site && tree->map->has_probes)
		add_to_location(tree, call.node, call.location, branch->count);
	if (!tree->map->has_probes) {
		uint32_t node = bm_context_nodes_add_callee(tree, call, callee);

		bm_add_count(&tree->nodes.items[node].entry_count, branch->count);
	}
}

/* Raises the count of each line of node to the sum of its calls. */
static void raise_call_sites(struct bm_profile_tree *tree, uint32_t node)
{
	struct bm_hash_map call_counts = {};

	bm_tree_each_record(index, tree, node) {
		struct bm_tree_record record = tree->records.items[index];

		if (record.callee >= BM_RECORD_EXTERNAL || !record.count)
			continue;

		uint64_t call_count =
				 bm_add_sat(bm_hash_map_get(&call_counts, record.location), record.count),
			 line_count = bm_tree_get_count(tree, node, record.location, BM_RECORD_COUNT);

		tree->has_failed |= !bm_hash_map_put(&call_counts, record.location, call_count);
		if (call_count > line_count)
			bm_tree_add_count(tree, node, record.location, BM_RECORD_COUNT,
					  call_count - line_count);
	}
	bm_hash_map_free(&call_counts);
}

/* Without probes, an inlined call has no count, so that of its first line is used. Callees come first. */
static void estimate_inlined_calls(struct bm_profile_tree *tree)
{
	for (uint32_t node = (uint32_t)tree->nodes.count - 1; node != BM_TREE_ROOT; node--) {
		if (bm_tree_has_counts(&tree->nodes.items[node]) && !tree->nodes.items[node].entry_count)
			add_to_caller(tree, node, bm_tree_estimate_entry_count(tree, node));
		raise_call_sites(tree, node);
	}
}

static void count_rows(struct context_counting *counting, const struct bm_call_contexts *contexts)
{
	size_t next_range = 0, next_branch = 0;

	for (uint32_t context = 0; context < contexts->nodes.count && !counting->tree->has_failed;
	     context++) {
		while (next_range < contexts->ranges.count &&
		       contexts->ranges.items[next_range].context_range.context == context)
			add_range(counting, &contexts->ranges.items[next_range++]);
		flush_sites(counting, context);
		while (next_branch < contexts->branches.count &&
		       contexts->branches.items[next_branch].context_branch.context == context)
			count_branch(counting, &contexts->branches.items[next_branch++]);
	}
	if (!counting->tree->map->has_probes)
		estimate_inlined_calls(counting->tree);
}

bool bm_contexts_count(struct bm_profile_tree *tree, const struct bm_call_contexts *contexts,
		       const struct bm_address_counts *counts, const struct bm_binary_profile *binary)
{
	struct context_counting counting = { tree, .site_counts = calloc(tree->map->sites.count + 1,
									 sizeof(*counting.site_counts)) };
	bool ok = counting.site_counts && bm_vec_reserve(&counting.counted_sites, tree->map->sites.count) &&
		  bm_context_nodes_init(&counting.nodes, tree, contexts, &counts->disasm, binary);

	bm_vec_each(range, &counts->ranges)
		ok = ok &&
		     bm_hash_map_put(&counting.valid_ranges, hash_pair(range->range.start, range->range.end),
				     bm_code_map_find_site(tree->map, range->range.start) + 1);
	if (ok)
		count_rows(&counting, contexts);
	bm_context_nodes_free(&counting.nodes);
	bm_hash_map_free(&counting.valid_ranges);
	free(counting.site_counts);
	bm_vec_free(&counting.counted_sites);
	return ok && !tree->has_failed;
}
