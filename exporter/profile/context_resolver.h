/* context_resolver.h: turns stored calling contexts into sequences of call sites, by decoding the binary. */
#pragma once
#include "common/profile/context_tree.h"
#include "exporter/profile/context_counts.h"

/* Fills the empty contexts->nodes from tree, whose contexts are those of binary, and sets indices[i] to the
 * context of node i of tree. A context starts again after a return address that follows no call. counts are
 * those of binary. Returns false if allocation fails. */
[[nodiscard]] bool bm_contexts_resolve(const struct bm_binary_profile *binary,
				       const struct bm_branch_counts *counts,
				       const struct bm_context_tree *tree, struct bm_call_contexts *contexts,
				       uint32_t *indices);
