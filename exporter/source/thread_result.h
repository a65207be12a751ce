/* thread_result.h: the rows and names that one thread reads from compile units, and their merge into a source
 * profile. Private to exporter/source/. */
#pragma once
#include "common/hash_map.h"
#include "exporter/source/build_input.h"

/* In these rows a name is represented by its hash. */
enum bm_result_table {
	BM_RESULT_INSTANCES,
	BM_RESULT_LINES,
	BM_RESULT_CALLS,     /* line: callee is the target address */
	BM_RESULT_ENTRIES,   /* key: function address, name */
	BM_RESULT_TIMES,     /* key: name, time of its first sample */
	BM_RESULT_POSITIONS, /* see bm_source_locate_code() */
	BM_RESULT_FRAMES,    /* see bm_source_find_frames() */
	BM_RESULT_TABLES
};

struct bm_thread_result {
	BM_VEC(struct bm_row) tables[BM_RESULT_TABLES];
	bm_source_names names;
	struct bm_hash_map name_indices; /* name hash to 1 + index in names */
	struct bm_line_table lines;	 /* of the current unit */
};

/* The outcome of reading one unit. A weight is a sum of the execution counts of bytes. */
struct bm_unit_stats {
	uint64_t offset;
	uint64_t weight;       /* of the unit's address ranges */
	uint64_t attributed;   /* the part of weight that lies in functions */
	uint64_t without_line; /* the part in functions without a declaration line */
	size_t line_row_count; /* proportional to what libdw retains until the handle is closed */
	unsigned gcc;	       /* major version if GCC built the unit, else 0 */
	char *error;	       /* owned; why the unit was skipped, or NULL */
};

/* Moves the rows and names of count results into profile. Returns false if out of memory; the caller frees
 * results and profile in either case. */
[[nodiscard]] bool bm_thread_results_merge(struct bm_thread_result *results, size_t count, unsigned threads,
					   struct bm_source_profile *profile);
/* Frees result. Accepts a zeroed struct. */
void bm_thread_result_free(struct bm_thread_result *result);
