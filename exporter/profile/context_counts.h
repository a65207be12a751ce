/* context_counts.h: one binary's counts by calling context, at link-time addresses. */
#pragma once
#include "exporter/profile/binary_profile.h"

/* A sequence of call sites: those of its parent, followed by call_site. Its outermost callers may be missing.
 * A tail call adds no call site, so the callee of call_site can differ from the function that ran. */
struct bm_call_context {
	uint32_t parent;    /* an index below this context's own */
	uint64_t call_site; /* of the call instruction; BM_ADDRESS_EXTERNAL for frames of other binaries */
};

/* In the rows, context is an index into nodes. All tables are sorted. */
struct bm_call_contexts {
	/* Distinct contexts, in an order that depends only on their call sites. Item 0 is the empty context.
	 * Some may have no rows. */
	BM_VEC(struct bm_call_context) nodes;
	/* View context_range. Summed over the contexts, these are the ranges of bm_branch_counts_read(),
	 * inferred ones included. What ran in an unknown context is in the empty one. */
	struct bm_rows ranges;
	/* View context_branch, in the context before the branch, with BM_ADDRESS_EXTERNAL for an external
	 * end. Summed over the contexts, these are all branches. Only calls and unconditional jumps are sure
	 * to have their context; conditional branches and returns may be in the empty one. */
	struct bm_rows branches;
	/* View context_sample: the IP samples. address is BM_ADDRESS_EXTERNAL for a sample in a callee that
	 * is in another binary. */
	struct bm_rows samples;
};
