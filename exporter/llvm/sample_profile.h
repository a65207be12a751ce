/* sample_profile.h: the content of an LLVM sample profile, which the text and extbinary writers serialize. */
#pragma once
#include "exporter/source/source_profile.h"

struct bm_llvm_profile {
	/* It has only the instances and targets that LLVM can read and apply. The rows of an instance whose
	 * caller was removed remain, so readers start from the top-level functions. */
	struct bm_source_profile source;
	bool has_probes, is_flow_sensitive;
	bool is_pre_inlined; /* An instance has the attribute BM_SHOULD_INLINE. */
};

/* Builds the profile of binary; the caller frees profile->source. Fails with -ENODATA, naming the cause, if
 * it would be empty. On failure profile holds no resources. */
[[nodiscard]] int bm_llvm_profile_build(const struct bm_binary_profile *binary,
					struct bm_llvm_profile *profile, struct bm_error *err);

/* Removes the rows of the line at location from the front of targets, which are sorted, and returns them. */
static inline struct bm_rows bm_llvm_take_targets(struct bm_rows *targets, uint64_t location)
{
	struct bm_rows taken = { targets->items, 0, 0 };

	for (; targets->count && targets->items->line.location == location;
	     targets->items++, targets->count--)
		taken.count++;
	return taken;
}
