/* context_counter.h: counts probes or lines by calling context. */
#pragma once
#include "exporter/llvm/profile_tree.h"
#include "exporter/profile/call_contexts.h"

/* Fills the empty tree with the counts of contexts. Skips the ranges that are not in counts. An inlined call
 * is counted at its call site like any other. Returns false if out of memory. */
[[nodiscard]] bool bm_contexts_count(struct bm_profile_tree *tree, const struct bm_call_contexts *contexts,
				     const struct bm_address_counts *counts,
				     const struct bm_binary_profile *binary);
