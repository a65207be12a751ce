/* tree_builder.h: builds the source profile of a binary that has pseudo probes or calling contexts. */
#pragma once
#include "exporter/source/source_profile.h"

/* Returns whether the profile of binary is counted by calling context. */
bool bm_tree_uses_contexts(const struct bm_binary_profile *binary);

/* Fills the empty profile. Unless has_probes, bm_tree_uses_contexts() must be true. The caller frees profile,
 * also after a failure. Returns 0 or -errno. */
[[nodiscard]] int bm_tree_build_profile(const struct bm_binary_profile *binary, bool has_probes,
					struct bm_source_profile *profile, struct bm_error *err);
