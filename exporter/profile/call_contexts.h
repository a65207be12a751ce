/* call_contexts.h: reads one binary's counts by calling context. */
#pragma once
#include "exporter/profile/context_counts.h"

/* Returns whether any count of binary has a context other than the empty one. */
bool bm_binary_has_contexts(const struct bm_binary_profile *binary);

/* Initializes contexts from the bound binary, which may have no call stacks. Returns 0 or -errno. */
[[nodiscard]] int bm_call_contexts_read(const struct bm_binary_profile *binary,
					struct bm_call_contexts *contexts, struct bm_error *err);
/* Like bm_call_contexts_read(), but leaves the ranges and branches empty. */
[[nodiscard]] int bm_call_contexts_read_samples(const struct bm_binary_profile *binary,
						struct bm_call_contexts *contexts, struct bm_error *err);
/* Frees and zeroes contexts. Accepts a zeroed one. */
void bm_call_contexts_free(struct bm_call_contexts *contexts);
