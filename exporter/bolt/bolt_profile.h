/* bolt_profile.h: what fdata and YAML have in common: the counts of edges between BOLT's basic blocks, or of
 * sampled instructions, by function and offset. For BOLT's output, they describe its input. BOLT discards a
 * function's whole profile if one edge does not match its CFG, so such counts are skipped. */
#pragma once
#include "exporter/bolt/edges.h"
#include "exporter/bolt/symbol_names.h"
#include "exporter/profile/mismatch_stats.h"

/* The edges from a few consecutive functions. */
struct bm_bolt_part {
	bm_bolt_edges edges;
	struct bm_mismatch_stats stats;
};

/* Must not be moved. May be shared between threads. */
struct bm_bolt_profile {
	const struct bm_binary_profile *binary;
	struct bm_branch_counts counts; /* If it has samples, each edge is an IP sample, without a target. */
	struct bm_bat bat;
	struct bm_disasm disasm;
	struct bm_bolt_names names;
	BM_VEC(const struct bm_function *) functions; /* the decoded ones */
	struct bm_bolt_part *parts;		      /* The last has the edges from unknown sources. */
	size_t part_count;
	struct bm_mismatch_stats stats;
};

/* Fills profile from binary, which must outlive it; the caller calls bm_bolt_profile_free(). On failure
 * returns -errno (-ENODATA: no symbols or no usable counts; -ESTALE: the wrong binary) and leaves nothing to
 * free. */
[[nodiscard]] int bm_bolt_profile_read(struct bm_bolt_profile *profile,
				       const struct bm_binary_profile *binary, struct bm_error *err);
/* Like bm_bolt_profile_read(), but stops before collecting the parts and their statistics. */
[[nodiscard]] int bm_bolt_profile_decode(struct bm_bolt_profile *profile,
					 const struct bm_binary_profile *binary, struct bm_error *err);
/* Applies bm_bolt_extend_range() to the ranges of the decoded profile that start at a block in a table. This
 * leaves them unsorted. */
void bm_bolt_profile_extend_ranges(struct bm_bolt_profile *profile);
/* Frees and zeroes profile. Accepts a zeroed one. */
void bm_bolt_profile_free(struct bm_bolt_profile *profile);
