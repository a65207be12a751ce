/* The hottest contexts are kept whole. The others are cut to their innermost steps, which makes many of them
 * equal, and the hottest of these are kept. This repeats with fewer steps, each time with half of the
 * remaining capacity. */
#include "common/profile/context_trimming.h"

#include "common/profile/context_tree.h"

static constexpr unsigned STEP_LIMITS[] = { BM_CONTEXT_DEPTH_MAX, 8, 3, 1 };

struct trimmed_context {
	uint64_t weight;
	uint64_t id; /* the ID that replaces this context's; that of the empty context until it is kept */
};

struct context_trimmer {
	struct bm_context_tree tree;
	struct trimmed_context *contexts; /* by index in tree */
	struct bm_rows *kept;		  /* the new BM_CONTEXTS */
	struct bm_hash_map kept_ids;
	struct bm_rows order;
	unsigned threads;
};

/* Sets steps to the rows that define the innermost step_limit steps of the context at index, outermost first,
 * each with its own ID as count. Returns their number. */
static size_t get_steps(const struct context_trimmer *trimmer, uint32_t index, unsigned step_limit,
			struct bm_row *steps)
{
	const struct bm_context_node *nodes = trimmer->tree.nodes.items, *node = &nodes[index];
	size_t count = MIN(node->depth, step_limit);
	uint64_t id = bm_context_get_root_id(trimmer->contexts[index].id);

	for (size_t i = count; i-- > 0; node = &nodes[node->parent])
		steps[i] = (struct bm_row){ .context_node = { 0, node->source, .target = node->target } };
	for (struct bm_row *step = steps; step < steps + count; step++) {
		step->context_node.parent = id;
		step->count = id =
			bm_context_get_id(id, step->context_node.source, step->context_node.target);
	}
	return count;
}

/* Sets trimmer->order to the contexts that have counts and are not kept yet, by descending total weight of
 * those that are equal in their innermost step_limit steps. */
static void order_contexts(struct context_trimmer *trimmer, unsigned step_limit)
{
	struct bm_row steps[BM_CONTEXT_DEPTH_MAX];
	struct bm_rows *order = &trimmer->order;

	order->count = 0;
	for (uint32_t i = 1; i < trimmer->tree.nodes.count; i++) {
		const struct trimmed_context *context = &trimmer->contexts[i];

		if (!context->weight || bm_location_get_offset(context->id))
			continue;

		/* Whole contexts are distinct. */
		uint64_t group = step_limit == BM_CONTEXT_DEPTH_MAX
					 ? i
					 : steps[get_steps(trimmer, i, step_limit, steps) - 1].count;

		order->items[order->count++] =
			(struct bm_row){ .order = { 0, group, i }, .count = context->weight };
	}
	bm_rows_combine(order, trimmer->threads);
	for (size_t first = 0, end = 0; first < order->count;) {
		uint64_t weight = 0;

		for (; end < order->count &&
		       order->items[end].order.secondary == order->items[first].order.secondary;
		     end++)
			weight = bm_add_sat(weight, order->items[end].count);
		while (first < end)
			order->items[first++].order.primary = ~weight;
	}
	bm_rows_combine(order, trimmer->threads);
}

/* Keeps contexts in order, with step_limit steps, until the next one would exceed limit. */
static bool keep_contexts(struct context_trimmer *trimmer, unsigned step_limit, size_t limit)
{
	struct bm_row steps[BM_CONTEXT_DEPTH_MAX];

	order_contexts(trimmer, step_limit);
	bm_vec_each(row, &trimmer->order) {
		uint32_t index = (uint32_t)row->order.index;
		size_t count = get_steps(trimmer, index, step_limit, steps), first_new = count;

		while (first_new && !bm_hash_map_get(&trimmer->kept_ids, steps[first_new - 1].count))
			first_new--;
		if (!count || trimmer->kept->count + count - first_new > limit)
			break;
		trimmer->contexts[index].id = steps[count - 1].count;
		for (struct bm_row *step = steps + first_new; step < steps + count; step++) {
			if (!bm_hash_map_put(&trimmer->kept_ids, step->count, 1))
				return false;
			step->count = 0;
			trimmer->kept->items[trimmer->kept->count++] = *step;
		}
	}
	return true;
}

static void weigh_contexts(struct context_trimmer *trimmer, const struct bm_rows *rows)
{
	bm_vec_each(row, rows) {
		uint64_t id = row->context_range.context;
		struct trimmed_context *context =
			&trimmer->contexts[bm_context_tree_find(&trimmer->tree, id)];

		*context = (struct trimmed_context){ bm_add_sat(context->weight, row->count),
						     bm_context_get_root_id(id) };
	}
}

static void replace_contexts(const struct context_trimmer *trimmer, struct bm_rows *rows)
{
	bm_vec_each(row, rows) {
		uint64_t *id = &row->context_range.context;
		uint32_t index = bm_context_tree_find(&trimmer->tree, *id);

		*id = index ? trimmer->contexts[index].id : bm_context_get_root_id(*id);
	}
	bm_rows_combine(rows, trimmer->threads);
}

bool bm_contexts_trim(struct bm_rows tables[BM_CONTEXT_TABLE_COUNT], size_t limit, unsigned threads)
{
	struct context_trimmer trimmer = { .kept = tables, .threads = threads };

	if (tables->count <= limit)
		return true;

	bool ok = bm_context_tree_init(&trimmer.tree, tables) &&
		  bm_rows_init(&trimmer.order, tables->count) &&
		  (trimmer.contexts = calloc(trimmer.tree.nodes.count, sizeof(*trimmer.contexts)));

	tables->count = 0;
	for (size_t i = 1; ok && i < BM_CONTEXT_TABLE_COUNT; i++)
		weigh_contexts(&trimmer, &tables[i]);
	for (size_t i = 0; ok && i < BM_COUNT(STEP_LIMITS); i++)
		ok = keep_contexts(&trimmer, STEP_LIMITS[i],
				   i + 1 < BM_COUNT(STEP_LIMITS) ? (limit + tables->count) / 2 : limit);
	for (size_t i = 1; ok && i < BM_CONTEXT_TABLE_COUNT; i++)
		replace_contexts(&trimmer, &tables[i]);
	bm_rows_combine(tables, threads);
	bm_context_tree_free(&trimmer.tree);
	bm_hash_map_free(&trimmer.kept_ids);
	bm_rows_free(&trimmer.order);
	free(trimmer.contexts);
	return ok;
}
