/* tree_export.h: converts a profile tree to a source profile. */
#pragma once
#include "exporter/llvm/profile_tree.h"

/* Adds the instances, lines and targets of tree to profile, which has the names of tree->map and no rows. If
 * is_pre_inlined, only the callees with BM_SHOULD_INLINE are nested, and their calls are subtracted from
 * their call sites. Returns false if out of memory. */
[[nodiscard]] bool bm_tree_export(const struct bm_profile_tree *tree, bool is_pre_inlined, unsigned threads,
				  struct bm_source_profile *profile);
