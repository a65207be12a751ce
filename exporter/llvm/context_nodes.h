/* context_nodes.h: finds the node of a profile tree for code that ran in a calling context. It expands
 * inlined calls, restores tail calls and collapses recursion. */
#pragma once
#include "exporter/llvm/profile_tree.h"
#include "exporter/llvm/tail_calls.h"
#include "exporter/profile/call_contexts.h"

/* A call site in a profile tree. A function without a known caller is called from location 0 of the root. */
struct bm_tree_call {
	uint32_t node;
	uint64_t location;
};

/* A failed allocation sets tree->has_failed. */
struct bm_context_nodes {
	struct bm_profile_tree *tree;
	const struct bm_call_contexts *contexts;
	bool is_plain; /* Like llvm-profgen, restore tail calls only with probes, and keep every context. */
	struct bm_tail_calls tail_calls;
	struct bm_tree_call *calls; /* for each context: its innermost call */
	/* For each frame: its node in the context that was last asked for, plus one. */
	struct bm_cached_node {
		uint32_t context_position, node;
	} *cache;
};

/* Initializes nodes, and adds the callers of all contexts to tree. The caller frees nodes, also after a
 * failure. Returns false if out of memory. */
[[nodiscard]] bool bm_context_nodes_init(struct bm_context_nodes *nodes, struct bm_profile_tree *tree,
					 const struct bm_call_contexts *contexts,
					 const struct bm_disasm *disasm,
					 const struct bm_binary_profile *binary);
/* Frees nodes. Accepts a zeroed one. */
void bm_context_nodes_free(struct bm_context_nodes *nodes);

/* Returns the node of the frame of site in the context with that index. */
uint32_t bm_context_nodes_add_site(struct bm_context_nodes *nodes, uint32_t context,
				   const struct bm_code_site *site);
/* Returns the node of the function name when call calls it. */
uint32_t bm_context_nodes_add_callee(struct bm_profile_tree *tree, struct bm_tree_call call, uint32_t name);
