/* build.h: one build of a program, with the fragments of its split functions joined.
 * A function is identified by the index of its entry fragment in disasm.functions. */
#pragma once
#include "exporter/inference/graph.h"
#include "exporter/mapping/similarity/candidate_queue.h"

#include <math.h>

typedef BM_VEC(uint32_t) bm_indexes;

/* Returns count multiplied by scale, which is from 0 to 1. Rounds up, so that executed code stays executed.
 */
static inline uint64_t bm_scale_count(uint64_t count, double scale)
{
	return scale < 1 ? (uint64_t)ceil((double)count * scale) : count;
}

/* Taken branches or, in a profile without them, IP samples. */
struct bm_match_counts {
	double total;
	double exact;	    /* in code whose operations, constants and callees are unchanged */
	double approximate; /* in code that is similar */
};

/* Returns the counts that are neither matched exactly nor approximately. */
static inline double bm_match_counts_get_unmatched(const struct bm_match_counts *counts)
{
	return MAX(counts->total - counts->exact - counts->approximate, 0);
}

struct bm_fragment {
	uint32_t function;  /* that it belongs to; its own index if it is an entry fragment */
	uint32_t next;	    /* the next fragment of that function, or BM_NO_INDEX */
	uint32_t ordinal;   /* its position in that list */
	uint64_t base_name; /* a hash of its name without build-specific suffixes; 0 if it has no name */

	/* Of an entry fragment; set by bm_pairing_run(). */
	uint32_t pair;	     /* its function in the target, or BM_NO_INDEX if it is in only one build */
	uint64_t short_name; /* a hash of its name without the signature; 0 if it was paired by name */
	bool is_selected;    /* It has counts, or calls a function that has; in the target, its pair does. */
	bool is_compared;    /* It differs from its pair, or such a function may have inlined it. */
	bool is_identical;   /* in the profiled build: its pair has the same instructions and callees */
};

struct bm_build {
	const bm_functions *symbols;
	struct bm_disasm disasm;
	struct bm_fragment *fragments;	 /* one for each of disasm.functions */
	struct bm_measurements measured; /* borrowed; empty for the target; samples includes memory samples */
	struct bm_rows lines;		 /* see bm_source_locate_code(); may be empty */
};

/* Opens the build in file, whose symbols are functions. Both must outlive build. The caller calls
 * bm_build_close(). On failure returns -errno (-ENODATA: unsupported architecture or file type) and leaves
 * build zeroed. */
[[nodiscard]] int bm_build_open(struct bm_build *build, const struct bm_elf *file,
				const bm_functions *functions, unsigned threads, struct bm_error *err);
/* Frees and zeroes build. Accepts a zeroed one. */
void bm_build_close(struct bm_build *build);

/* Loops with index over the fragments of function, starting with its entry fragment. */
#define bm_build_each_fragment(index, build, function)                                                       \
	for (uint32_t index = (function); index != BM_NO_INDEX; index = (build)->fragments[index].next)

/* Requests all fragments of function for decoding. */
void bm_build_request(struct bm_build *build, uint32_t function);
/* Decodes the requested functions and sets all their labels. Afterwards, threads may build their graphs at
 * once. Fails only with -ENOMEM. */
[[nodiscard]] int bm_build_decode(struct bm_build *build, unsigned threads, struct bm_error *err);

/* Replaces build->lines with those of the functions that have is_compared. Fails only with -ENOMEM. */
[[nodiscard]] int bm_build_read_lines(struct bm_build *build, unsigned threads, struct bm_error *err);

/* Returns the addresses and the name of the fragment at index. */
static inline const struct bm_function *bm_build_get_fragment(const struct bm_build *build, uint32_t index)
{
	return &build->disasm.functions.items[index];
}

/* Returns the index of the fragment that contains address, or BM_NO_INDEX. */
static inline uint32_t bm_build_find_fragment(const struct bm_build *build, uint64_t address)
{
	const struct bm_function *fragment = bm_disasm_find_function(&build->disasm, nullptr, address);

	return fragment ? (uint32_t)(fragment - build->disasm.functions.items) : BM_NO_INDEX;
}

/* Returns the function that contains address in any of its fragments, or BM_NO_INDEX. */
static inline uint32_t bm_build_find_function(const struct bm_build *build, uint64_t address)
{
	uint32_t index = bm_build_find_fragment(build, address);

	return index == BM_NO_INDEX ? index : build->fragments[index].function;
}

/* Returns the size of function in bytes. */
uint64_t bm_build_get_size(const struct bm_build *build, uint32_t function);
/* Returns the measured calls and jumps to the entry of function from other functions. */
uint64_t bm_build_count_entries(const struct bm_build *build, uint32_t function);
