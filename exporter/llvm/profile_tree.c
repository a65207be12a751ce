#include "exporter/llvm/profile_tree.h"

static uint64_t hash_key(uint32_t node, uint64_t location, uint32_t name)
{
	return bm_hash_u64((uint64_t)node << 32 | name) + location;
}

static bool push_node(struct bm_profile_tree *tree, uint32_t name, uint16_t depth)
{
	return tree->nodes.count < BM_RECORD_FRAME &&
	       bm_vec_push(&tree->nodes, (struct bm_tree_node){ .parent = BM_LLVM_NONE,
								.name = name,
								.first_child = BM_LLVM_NONE,
								.first_record = BM_LLVM_NONE,
								.depth = depth });
}

bool bm_tree_init(struct bm_profile_tree *tree, const struct bm_llvm_code_map *map)
{
	*tree = (struct bm_profile_tree){ .map = map };
	return push_node(tree, BM_LLVM_NONE, 0);
}

void bm_tree_free(struct bm_profile_tree *tree)
{
	bm_vec_free(&tree->nodes);
	bm_vec_free(&tree->records);
	bm_hash_map_free(&tree->node_positions);
	bm_hash_map_free(&tree->record_positions);
	*tree = (struct bm_profile_tree){};
}

static void attach_node(struct bm_profile_tree *tree, uint32_t index, uint32_t parent, uint64_t location)
{
	struct bm_tree_node *nodes = tree->nodes.items, *node = &nodes[index];

	tree->has_failed |=
		!bm_hash_map_put(&tree->node_positions, hash_key(parent, location, node->name), index + 1);
	node->parent = parent;
	node->call_location = location;
	node->previous_sibling = BM_LLVM_NONE;
	node->next_sibling = nodes[parent].first_child;
	if (node->next_sibling != BM_LLVM_NONE)
		nodes[node->next_sibling].previous_sibling = index;
	nodes[parent].first_child = index;
}

static void detach_node(struct bm_profile_tree *tree, uint32_t index)
{
	struct bm_tree_node *nodes = tree->nodes.items, *node = &nodes[index];

	bm_hash_map_remove(&tree->node_positions, hash_key(node->parent, node->call_location, node->name));
	if (node->previous_sibling == BM_LLVM_NONE)
		nodes[node->parent].first_child = node->next_sibling;
	else
		nodes[node->previous_sibling].next_sibling = node->next_sibling;
	if (node->next_sibling != BM_LLVM_NONE)
		nodes[node->next_sibling].previous_sibling = node->previous_sibling;
	node->parent = BM_LLVM_NONE;
}

uint32_t bm_tree_find_child(const struct bm_profile_tree *tree, uint32_t parent, uint64_t location,
			    uint32_t name)
{
	return (uint32_t)(bm_hash_map_get(&tree->node_positions, hash_key(parent, location, name)) - 1);
}

uint32_t bm_tree_add_child(struct bm_profile_tree *tree, uint32_t parent, uint64_t location, uint32_t name)
{
	uint32_t child = bm_tree_find_child(tree, parent, location, name);

	if (child != BM_LLVM_NONE)
		return child;
	tree->has_failed = tree->has_failed || !push_node(tree, name, tree->nodes.items[parent].depth + 1);
	if (tree->has_failed)
		return BM_TREE_ROOT;
	child = (uint32_t)tree->nodes.count - 1;
	attach_node(tree, child, parent, location);
	return child;
}

void bm_tree_add_count(struct bm_profile_tree *tree, uint32_t node, uint64_t location, uint32_t callee,
		       uint64_t count)
{
	uint64_t key = hash_key(node, location, callee),
		 position = bm_hash_map_get(&tree->record_positions, key);
	uint32_t *first_record = &tree->nodes.items[node].first_record;

	if (position)
		bm_add_count(&tree->records.items[position - 1].count, count);
	else if (!tree->has_failed && tree->records.count < BM_LLVM_NONE &&
		 bm_vec_push(&tree->records,
			     (struct bm_tree_record){ location, count, callee, *first_record }) &&
		 bm_hash_map_put(&tree->record_positions, key, tree->records.count))
		*first_record = (uint32_t)tree->records.count - 1;
	else
		tree->has_failed = true;
}

uint64_t bm_tree_get_count(const struct bm_profile_tree *tree, uint32_t node, uint64_t location,
			   uint32_t callee)
{
	uint64_t position = bm_hash_map_get(&tree->record_positions, hash_key(node, location, callee));

	return position ? tree->records.items[position - 1].count : 0;
}

uint64_t bm_tree_estimate_entry_count(const struct bm_profile_tree *tree, uint32_t node)
{
	uint64_t first_location = UINT64_MAX;

	if (tree->nodes.items[node].entry_count)
		return tree->nodes.items[node].entry_count;
	bm_tree_each_record(index, tree, node) {
		const struct bm_tree_record *record = &tree->records.items[index];

		if (record->callee != BM_RECORD_FRAME)
			first_location = MIN(first_location, record->location);
		else if (tree->map->has_probes)
			first_location = MIN(first_location,
					     bm_source_get_rows(&tree->map->locations, record->location)
						     .items->line.location);
	}
	return bm_tree_get_count(tree, node, first_location, BM_RECORD_COUNT)
		       ?: tree->nodes.items[node].total > 0;
}

/* Moves the subtree of source to the call site location of parent, or adds it to the subtree there. */
static void move_subtree(struct bm_profile_tree *tree, uint32_t source, uint32_t parent, uint64_t location)
{
	struct bm_tree_node *nodes = tree->nodes.items;

	detach_node(tree, source);

	uint32_t target = bm_tree_find_child(tree, parent, location, nodes[source].name);

	if (target == BM_LLVM_NONE) {
		attach_node(tree, source, parent, location);
		return;
	}
	bm_add_count(&nodes[target].total, nodes[source].total);
	bm_add_count(&nodes[target].entry_count, nodes[source].entry_count);
	nodes[target].attributes |= nodes[source].attributes;
	bm_tree_each_record(index, tree, source) {
		struct bm_tree_record record = tree->records.items[index];

		bm_tree_add_count(tree, target, record.location, record.callee, record.count);
	}
	for (uint32_t child; (child = nodes[source].first_child) != BM_LLVM_NONE;)
		move_subtree(tree, child, target, nodes[child].call_location);
}

void bm_tree_promote(struct bm_profile_tree *tree, uint32_t node)
{
	move_subtree(tree, node, BM_TREE_ROOT, 0);
}
