/* profile_tree.h: a mutable profile in which each function has a node for each of its callers' call sites.
 *
 * Names and frames are those of a code map. If an allocation fails, the tree sets has_failed, and from then
 * on returns its root for a new node and discards new counts, so callers check once. */
#pragma once
#include "exporter/llvm/code_map.h"

/* The node whose children are the functions without a caller. It has no name. */
constexpr uint32_t BM_TREE_ROOT = 0;

/* The values are LLVM's. */
enum bm_inline_attribute {
	BM_WAS_INLINED = 1,   /* in the profiled build */
	BM_SHOULD_INLINE = 2, /* chosen by the pre-inliner */
};

struct bm_tree_node {
	uint64_t call_location; /* in parent */
	uint64_t total, entry_count;
	uint32_t parent; /* BM_LLVM_NONE for the root, and for a node that was merged into another */
	uint32_t name;
	uint32_t first_child, previous_sibling, next_sibling, first_record;
	uint16_t depth; /* when it was created */
	uint8_t attributes;
};

/* The callee of a record that holds the count of its location. */
constexpr uint32_t BM_RECORD_COUNT = BM_LLVM_NONE;
/* The callee of a record whose location is a frame: the frame's other locations have a count of 0. */
constexpr uint32_t BM_RECORD_FRAME = BM_LLVM_NONE - 1;

/* The callee of a record that marks a call to another binary: without a count, its location is unknown. */
constexpr uint32_t BM_RECORD_EXTERNAL = BM_LLVM_NONE - 2;

/* The count of a location of a node, or of the calls from there to the name callee. */
struct bm_tree_record {
	uint64_t location, count;
	uint32_t callee, next;
};

struct bm_profile_tree {
	const struct bm_llvm_code_map *map;
	BM_VEC(struct bm_tree_node) nodes;
	BM_VEC(struct bm_tree_record) records;
	struct bm_hash_map node_positions, record_positions; /* map the hash of a key to 1 + its index */
	bool has_failed;
};

/* Loops with child set to the index of each child of the node parent. */
#define bm_tree_each_child(child, tree, parent)                                                              \
	for (uint32_t child = (tree)->nodes.items[parent].first_child; child != BM_LLVM_NONE;                \
	     child = (tree)->nodes.items[child].next_sibling)
/* Loops with record set to the index of each record of node. */
#define bm_tree_each_record(record, tree, node)                                                              \
	for (uint32_t record = (tree)->nodes.items[node].first_record; record != BM_LLVM_NONE;               \
	     record = (tree)->records.items[record].next)

/* Initializes tree with only a root. map must outlive it. Returns false if out of memory. */
[[nodiscard]] bool bm_tree_init(struct bm_profile_tree *tree, const struct bm_llvm_code_map *map);
/* Frees and zeroes tree. Accepts a zeroed one. */
void bm_tree_free(struct bm_profile_tree *tree);

/* Returns the child of parent for the calls to name from location, which is 0 in the root, or BM_LLVM_NONE.
 */
uint32_t bm_tree_find_child(const struct bm_profile_tree *tree, uint32_t parent, uint64_t location,
			    uint32_t name);
/* Like bm_tree_find_child(), but creates a missing child. */
uint32_t bm_tree_add_child(struct bm_profile_tree *tree, uint32_t parent, uint64_t location, uint32_t name);

/* Adds count to a record of node, which it creates if necessary. Does not change the node's total. */
void bm_tree_add_count(struct bm_profile_tree *tree, uint32_t node, uint64_t location, uint32_t callee,
		       uint64_t count);
/* Returns the count of a record of node; 0 if there is none. */
uint64_t bm_tree_get_count(const struct bm_profile_tree *tree, uint32_t node, uint64_t location,
			   uint32_t callee);

/* Returns whether node has counts of its own, and is not only a caller of other nodes. */
static inline bool bm_tree_has_counts(const struct bm_tree_node *node)
{
	return node->first_record != BM_LLVM_NONE || node->entry_count;
}

/* Returns how often node was entered: its entry count or else the count of its first location. */
uint64_t bm_tree_estimate_entry_count(const struct bm_profile_tree *tree, uint32_t node);

/* Makes node and its descendants a function without a caller, or adds them to the one that exists. */
void bm_tree_promote(struct bm_profile_tree *tree, uint32_t node);
