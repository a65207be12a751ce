/* build_input.h: the counts and compile units from which a source profile is built. Threads may share
 * them. */
#pragma once
#include "exporter/dwarf/compile_units.h"
#include "exporter/source/address_counts.h"
#include "exporter/source/source_profile.h"

struct bm_source_input {
	const struct bm_binary_profile *binary;
	enum bm_source_dialect dialect;
	enum bm_source_encoding encoding;
	unsigned min_file_gcc;
	bool maps_code;	   /* Fill BM_RESULT_POSITIONS as bm_source_map_code() does, instead of the lines. */
	bool locates_code; /* Fill BM_RESULT_POSITIONS instead of the tables of counts. */
	bool finds_frames; /* With locates_code: fill BM_RESULT_FRAMES instead of BM_RESULT_POSITIONS. */
	struct bm_address_counts counts;
	struct bm_units units;
	struct bm_rows steps;	/* from bm_address_counts_build_steps() */
	struct bm_rows calls;	/* branch, to the start of a function */
	struct bm_rows entries; /* site: the sum of calls for each target */
};

/* Fills input, which must be zeroed except for binary, dialect, encoding and min_file_gcc. On failure it
 * holds no resources. */
int bm_source_input_read(struct bm_source_input *input, struct bm_error *err);
/* Frees input. Accepts a zeroed or freed struct. */
void bm_source_input_free(struct bm_source_input *input);

/* Returns the sum of the execution counts of the bytes in [start, end). */
uint64_t bm_source_get_weight(const struct bm_source_input *input, uint64_t start, uint64_t end);
/* Returns whether [start, end) has a range, a sample, or the source or target of a call. */
bool bm_source_has_counts(const struct bm_source_input *input, uint64_t start, uint64_t end);
