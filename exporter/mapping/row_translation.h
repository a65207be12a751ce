/* row_translation.h: produces the target's rows, from the profiled rows of identical functions and from the
 * mappings of the others. */
#pragma once
#include "exporter/mapping/function_mapping.h"
#include "exporter/profile/binary_profile.h"

struct bm_row_translation {
	const struct bm_binary_profile *profiled; /* bound to the file of builds[BM_PROFILED] */
	struct bm_build *const *builds;		  /* paired */
	const struct bm_function_mapping *mappings;
	size_t mapping_count;
	const double *shares; /* for each profiled function: of its counts, what its pair keeps */

	const struct bm_binary_profile *target; /* bound to the file of builds[BM_TARGET] and to output */
	struct bm_profile *output;
};

/* A profiled address, as the target sees it. */
struct bm_translated_address {
	/* In the target; BM_ADDRESS_EXTERNAL if it has no counterpart. A sentinel is kept. */
	uint64_t address;
	double share;	 /* of its function */
	bool is_changed; /* It is in the profiled build, but not in an identical function. */
	bool is_entry;
};

/* Translates address, of the profiled build or a sentinel. Of a changed function, only the entry has a
 * counterpart. */
struct bm_translated_address bm_address_translate(const struct bm_row_translation *input, uint64_t address);

/* Adds the rows of the tables before BM_WALK_ENDS to translation->output. Returns 0 or -errno. */
[[nodiscard]] int bm_rows_translate(const struct bm_row_translation *translation, struct bm_error *err);
