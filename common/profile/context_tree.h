/* context_tree.h: calling contexts, their IDs, and the tree that the rows of BM_CONTEXTS form.
 *
 * A context belongs to one binary. It is the empty context, or its parent followed by one step, which is a
 * source and a target:
 * - No source: a frame whose return address is target. With no target either, frames of other binaries.
 * - A source: a later branch that may be a call or a return, which only the binary can tell. The context is
 *   the stack before that branch. An end in another binary is BM_LOCATION_EXTERNAL as the source, and
 *   BM_LOCATION_NONE as the target. */
#pragma once
#include "common/profile/profile.h"

constexpr int BM_CONTEXT_DEPTH_MAX = 256; /* in steps */

/* Returns the ID of the empty context of the binary of location, which may be the ID of a context. */
static inline uint64_t bm_context_get_root_id(uint64_t location)
{
	return location & ~BM_OFFSET_MASK;
}

/* Returns the ID of the context that has the ID parent followed by a step. The ID has the binary number of
 * parent and does not otherwise depend on binary numbers, so it is the same on all hosts. Files store it. */
static inline uint64_t bm_context_get_id(uint64_t parent, uint64_t source, uint64_t target)
{
	uint64_t hash = bm_location_get_offset(parent) * UINT64_C(0xd6e8feb86659fd93) +
			bm_location_get_offset(source) * UINT64_C(0xa0761d6478bd642f) +
			bm_location_get_offset(target) * UINT64_C(0xe7037ed1a0b428db) +
			(bm_location_get_binary(source) ? 2 : 0) + (bm_location_get_binary(target) ? 4 : 0) +
			1;

	hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
	hash = (hash ^ hash >> 29) * UINT64_C(0xbf58476d1ce4e5b9);
	return bm_context_get_root_id(parent) | (hash >> (64 - BM_OFFSET_BITS) ?: 1);
}

/* The node at index 0 stands for the empty contexts of all binaries. */
struct bm_context_tree {
	BM_VEC(struct bm_context_node {
		uint64_t source, target;
		uint32_t parent; /* an index below this node's own */
		uint32_t depth;
	})
	nodes;
	struct bm_hash_map indices; /* ID to index plus one */
};

/* Initializes tree from the sorted rows of BM_CONTEXTS. An ID that two rows share stands for the empty
 * context, as does one whose steps exceed BM_CONTEXT_DEPTH_MAX. Returns false, with tree zeroed, if
 * allocation fails. */
[[nodiscard]] bool bm_context_tree_init(struct bm_context_tree *tree, const struct bm_rows *rows);
/* Frees and zeroes tree. Accepts a zeroed one. */
void bm_context_tree_free(struct bm_context_tree *tree);

/* Returns the index of the node with this ID; 0 if there is none. */
static inline uint32_t bm_context_tree_find(const struct bm_context_tree *tree, uint64_t id)
{
	return (uint32_t)(bm_hash_map_get(&tree->indices, id) ?: 1) - 1;
}
