#include "exporter/llvm/pre_inliner.h"

#include "exporter/llvm/call_order.h"
#include "exporter/llvm/summary.h"
#include "exporter/source/inline_units.h"

/* The thresholds, which are those of llvm-profgen 22. Cutoffs are in millionths, and sizes in bytes. */
constexpr uint64_t COLD_CUTOFF = 999999;     /* A call with at most this count is not inlined. */
constexpr uint64_t HOTTEST_CUTOFF = 100000;  /* A call with at least this count gets the whole size limit. */
constexpr double CALLEE_SIZE_MAX = 150000;   /* It falls linearly with the count, to 1 at the cold count. */
constexpr uint64_t WAS_INLINED_FACTOR = 100; /* for that limit, if the profiled build had inlined the call */
constexpr uint64_t GROWTH_FACTOR = 12;	     /* A caller grows until it has this multiple of its size, */
constexpr uint64_t GROWTH_LIMIT_MIN = 100;   /* but at least this size, */
constexpr uint64_t GROWTH_LIMIT_MAX = 50000; /* and at most this size. */

struct inline_candidate {
	uint64_t call_count, size;
	uint32_t node;
};

struct pre_inliner {
	struct bm_profile_tree *tree;
	const struct bm_inline_sizes *sizes;
	const uint64_t *units; /* for each name */
	uint64_t cold_count, hottest_count;
	BM_VEC(struct inline_candidate) queue; /* a binary heap */
};

/* Callees without code come first, then hot calls, then small callees. */
static bool has_priority(const struct inline_candidate *a, const struct inline_candidate *b)
{
	return (bm_compare_u64(!a->size, !b->size) ?: bm_compare_u64(a->call_count, b->call_count) ?: bm_compare_u64(b->size, a->size) ?: bm_compare_u64(b->node, a->node)) > 0;
}

static void push_candidate(struct pre_inliner *inliner, struct inline_candidate candidate)
{
	size_t index = inliner->queue.count;

	if (!bm_vec_push(&inliner->queue, candidate)) {
		inliner->tree->has_failed = true;
		return;
	}
	for (; index && has_priority(&candidate, &inliner->queue.items[(index - 1) / 2]);
	     index = (index - 1) / 2)
		inliner->queue.items[index] = inliner->queue.items[(index - 1) / 2];
	inliner->queue.items[index] = candidate;
}

static struct inline_candidate pop_candidate(struct pre_inliner *inliner)
{
	struct inline_candidate *items = inliner->queue.items, best = items[0],
				last = items[--inliner->queue.count];
	size_t index = 0;

	for (size_t child; (child = 2 * index + 1) < inliner->queue.count; index = child) {
		child += child + 1 < inliner->queue.count && has_priority(&items[child + 1], &items[child]);
		if (!has_priority(&items[child], &last))
			break;
		items[index] = items[child];
	}
	items[index] = last;
	return best;
}

static uint64_t get_call_count(const struct bm_profile_tree *tree, uint32_t node)
{
	const struct bm_tree_node *callee = &tree->nodes.items[node];
	uint64_t entry_count = bm_tree_estimate_entry_count(tree, node),
		 call_count = bm_tree_get_count(tree, callee->parent, callee->call_location, callee->name);

	return MAX(entry_count, call_count);
}

static void push_callees(struct pre_inliner *inliner, uint32_t caller)
{
	const struct bm_profile_tree *tree = inliner->tree;

	bm_tree_each_child(child, tree, caller)
		if (bm_tree_has_counts(&tree->nodes.items[child]))
			push_candidate(inliner,
				       (struct inline_candidate){
					       get_call_count(tree, child),
					       bm_inline_sizes_get(inliner->sizes, tree, child), child });
}

/* If the compiler cannot inline a selected callee into function, the callee's own unit never sees those
 * counts. */
static bool should_inline(const struct pre_inliner *inliner, uint32_t function,
			  const struct inline_candidate *candidate)
{
	const struct bm_tree_node *callee = &inliner->tree->nodes.items[candidate->node];
	bool was_inlined = callee->attributes & BM_WAS_INLINED;

	if (candidate->call_count <= inliner->cold_count ||
	    (!was_inlined && !bm_can_inline(inliner->units[function], inliner->units[callee->name])))
		return false;

	double hotness = candidate->call_count >= inliner->hottest_count
				 ? 1
				 : (double)(candidate->call_count - inliner->cold_count) /
					   (double)(inliner->hottest_count - inliner->cold_count);
	uint64_t size_limit = (uint64_t)(CALLEE_SIZE_MAX * hotness) + 1;

	return candidate->size < size_limit * (was_inlined ? WAS_INLINED_FACTOR : 1);
}

/* nodes are the function's nodes, in the view order. Those that no caller has inlined by now stay calls. */
static void process_function(struct pre_inliner *inliner, uint32_t name, struct bm_rows nodes)
{
	struct bm_profile_tree *tree = inliner->tree;

	bm_vec_each(row, &nodes) {
		const struct bm_tree_node *node = &tree->nodes.items[row->order.index];

		if (node->parent != BM_LLVM_NONE && node->parent != BM_TREE_ROOT &&
		    !(node->attributes & BM_SHOULD_INLINE))
			bm_tree_promote(tree, (uint32_t)row->order.index);
	}

	uint32_t function = bm_tree_find_child(tree, BM_TREE_ROOT, 0, name);

	if (function == BM_LLVM_NONE || !bm_tree_has_counts(&tree->nodes.items[function]))
		return;

	uint64_t size = bm_inline_sizes_get(inliner->sizes, tree, function),
		 size_limit = MAX(MIN(size * GROWTH_FACTOR, GROWTH_LIMIT_MAX), GROWTH_LIMIT_MIN);

	inliner->queue.count = 0;
	push_callees(inliner, function);
	while (inliner->queue.count && size < size_limit) {
		struct inline_candidate candidate = pop_candidate(inliner);

		if (!should_inline(inliner, name, &candidate))
			continue;
		tree->nodes.items[candidate.node].attributes |= BM_SHOULD_INLINE;
		size += candidate.size;
		push_callees(inliner, candidate.node);
	}
}

/* The thresholds come from the counts of each function summed over its contexts. */
static void compute_thresholds(struct pre_inliner *inliner, struct bm_rows *rows, unsigned threads)
{
	const struct bm_profile_tree *tree = inliner->tree;

	for (uint32_t node = 1; node < tree->nodes.count; node++)
		bm_tree_each_record(index, tree, node)
			if (tree->records.items[index].callee == BM_RECORD_COUNT)
				bm_append_row(rows,
					      .key = { tree->nodes.items[node].name,
						       tree->records.items[index].location },
					      .count = tree->records.items[index].count);
	bm_rows_combine(rows, threads);

	struct bm_llvm_summary summary = bm_summary_compute(rows, threads);

	inliner->cold_count = bm_summary_get_min_count(&summary, COLD_CUTOFF);
	inliner->hottest_count = bm_summary_get_min_count(&summary, HOTTEST_CUTOFF);
}

/* Replaces the contents of edges with the calls between functions that are not cold. */
static void build_call_graph(const struct pre_inliner *inliner, struct bm_rows *edges, unsigned threads)
{
	const struct bm_profile_tree *tree = inliner->tree;
	size_t kept = 0;

	edges->count = 0;
	for (uint32_t index = 1; index < tree->nodes.count; index++) {
		const struct bm_tree_node *callee = &tree->nodes.items[index],
					  *caller = &tree->nodes.items[callee->parent];

		if (callee->parent != BM_TREE_ROOT && bm_tree_has_counts(callee) &&
		    bm_tree_has_counts(caller))
			bm_append_row(edges, .edge = { caller->name, callee->name, 0 },
				      .count = get_call_count(tree, index));
	}
	bm_rows_combine(edges, threads);
	bm_vec_each(edge, edges)
		if (edge->count > inliner->cold_count)
			edges->items[kept++] = *edge;
	edges->count = kept;
}

bool bm_pre_inliner_run(struct bm_profile_tree *tree, const struct bm_inline_sizes *sizes,
			const uint64_t *units, unsigned threads)
{
	struct pre_inliner inliner = { tree, .sizes = sizes, .units = units };
	size_t function_count = tree->map->names.count;
	uint32_t *order = calloc(function_count + 1, sizeof(*order));
	struct bm_rows rows = {};
	bool ok = order && bm_rows_init(&rows, MAX(tree->records.count, tree->nodes.count));

	if (ok) {
		compute_thresholds(&inliner, &rows, threads);
		build_call_graph(&inliner, &rows, threads);
		ok = bm_call_order_compute(&rows, function_count, order);
	}
	if (ok) {
		rows.count = 0;
		for (size_t i = 1; i < tree->nodes.count; i++)
			bm_append_row(&rows, .order = { tree->nodes.items[i].name, 0, i });
		bm_rows_combine(&rows, threads);
		for (size_t i = 0; i < function_count && !tree->has_failed; i++)
			process_function(&inliner, order[i],
					 bm_rows_find_range(&rows, order[i], order[i] + UINT64_C(1)));
	}
	free(order);
	bm_rows_free(&rows);
	bm_vec_free(&inliner.queue);
	return ok && !tree->has_failed;
}
