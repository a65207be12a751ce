#include "common/profile/context_tree.h"

/* Values of bm_context_tree.indices during construction. */
constexpr uint64_t EMPTY_CONTEXT = 1;
constexpr uint64_t PENDING_ROW = UINT64_C(1) << 63; /* plus the index of the row */

static uint64_t get_row_id(const struct bm_row *row)
{
	return bm_context_get_id(row->context_node.parent, row->context_node.source,
				 row->context_node.target);
}

/* Adds the node with this ID and its ancestors, unless they are in tree, and returns its index. It only
 * replaces values in tree->indices, and the nodes have capacity, so it cannot fail. */
static uint32_t add_node(struct bm_context_tree *tree, const struct bm_rows *rows, uint64_t id,
			 unsigned depth)
{
	uint64_t value = bm_hash_map_get(&tree->indices, id) ?: EMPTY_CONTEXT;

	if (value < PENDING_ROW)
		return (uint32_t)value - 1;

	const struct bm_row *row = &rows->items[value - PENDING_ROW];

	/* This ends a cycle of IDs. */
	bm_hash_map_put(&tree->indices, id, EMPTY_CONTEXT);

	uint32_t parent =
		depth < BM_CONTEXT_DEPTH_MAX ? add_node(tree, rows, row->context_node.parent, depth + 1) : 0;

	if (tree->nodes.items[parent].depth == BM_CONTEXT_DEPTH_MAX)
		return 0;
	tree->nodes.items[tree->nodes.count] =
		(struct bm_context_node){ row->context_node.source, row->context_node.target, parent,
					  tree->nodes.items[parent].depth + 1 };
	bm_hash_map_put(&tree->indices, id, ++tree->nodes.count);
	return (uint32_t)tree->nodes.count - 1;
}

bool bm_context_tree_init(struct bm_context_tree *tree, const struct bm_rows *rows)
{
	*tree = (struct bm_context_tree){};

	bool ok = rows->count < UINT32_MAX && bm_vec_reserve(&tree->nodes, rows->count + 1);

	for (size_t i = 0; ok && i < rows->count; i++) {
		uint64_t id = get_row_id(&rows->items[i]);

		ok = bm_hash_map_put(&tree->indices, id,
				     bm_hash_map_get(&tree->indices, id) ? EMPTY_CONTEXT : PENDING_ROW + i);
	}
	if (!ok) {
		bm_context_tree_free(tree);
		return false;
	}
	tree->nodes.items[tree->nodes.count++] = (struct bm_context_node){};
	for (size_t i = 0; i < rows->count; i++)
		add_node(tree, rows, get_row_id(&rows->items[i]), 0);
	return true;
}

void bm_context_tree_free(struct bm_context_tree *tree)
{
	bm_vec_free(&tree->nodes);
	bm_hash_map_free(&tree->indices);
}
