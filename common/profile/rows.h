/* rows.h: the record type of all count tables, and sortable arrays of it. */
#pragma once
#include "common/util.h"

#include <stddef.h>
#include <stdint.h>

constexpr int BM_ROW_KEYS = 3;

/* Sorting and hashing use key and extra. Other code uses the view of its table; unused keys are 0.
 * Every view spans all keys, because an initializer zeroes only the union member that it names. */
struct bm_row {
	union {
		uint64_t key[BM_ROW_KEYS];
		/* clang-format off */
		struct { uint64_t address, unused[2]; } site;
		struct { uint64_t source, target, unused; } branch;
		struct { uint64_t target, source, unused; } incoming;
		struct { uint64_t source, target, range_end; } trace;
		struct { uint64_t start, end, source; } range; /* source: of the branch to start */
		struct { uint64_t instruction, data, unused; } access;
		struct { uint64_t address, reason, range_start; } walk_end;
		struct { uint64_t parent, source, target; } context_node;
		struct { uint64_t context, start, end; } context_range;
		struct { uint64_t context, source, target; } context_branch;
		struct { uint64_t context, address, unused; } context_sample;
		struct { uint64_t first, second, context; } context_weight; /* of a range, branch or sample */
		struct { uint64_t from, to, kind; } edge; /* between blocks or functions, by index */
		struct { uint64_t primary, secondary, index; } order; /* sorts the indices of another array */
		struct { uint64_t parent, location, name; } instance; /* of an inlined function */
		struct { uint64_t instance, location, callee; } line;
		struct { uint64_t start, end, line; } position; /* of code in the source */
		struct { uint64_t caller, line, callee; } call; /* between functions, by ID */
		struct { uint64_t address, depth, name; } frame; /* depth 0 is the innermost function */
		/* clang-format on */
	};
	uint64_t count;
	union {
		uint64_t extra, mispredictions, first_time, entry_count, sample_count, start_line,
			indirect_count;
	};
};

/* Returns whether all key words of a and b are equal. */
static inline bool bm_row_has_same_key(const struct bm_row *a, const struct bm_row *b)
{
	return !((a->key[0] ^ b->key[0]) | (a->key[1] ^ b->key[1]) | (a->key[2] ^ b->key[2]));
}

/* Returns whether the key of a is lexicographically less than that of b. */
static inline bool bm_row_is_before(const struct bm_row *a, const struct bm_row *b)
{
	if (a->key[0] != b->key[0])
		return a->key[0] < b->key[0];
	return a->key[1] != b->key[1] ? a->key[1] < b->key[1] : a->key[2] < b->key[2];
}

/* Adds the count and extra of row to sum, saturating. With extra_is_time, extra is a timestamp (0: unknown)
 * and the minimum is kept. */
static inline void bm_row_add(struct bm_row *sum, const struct bm_row *row, bool extra_is_time)
{
	sum->count = bm_add_sat(sum->count, row->count);
	sum->extra =
		extra_is_time ? bm_min_nonzero(sum->extra, row->extra) : bm_add_sat(sum->extra, row->extra);
}

/* An array that grows only in bm_rows_reserve(). Unused capacity is never touched, so overestimating it is
 * cheap. */
struct bm_rows {
	struct bm_row *items;
	size_t count, capacity;
};

/* Makes rows an empty array with this capacity. Returns false if allocation fails. */
bool bm_rows_init(struct bm_rows *rows, size_t capacity);
/* Frees rows and zeroes it. Accepts a zeroed one. */
void bm_rows_free(struct bm_rows *rows);
/* Ensures capacity for extra_count more rows, which may move the items. Returns false, with rows unchanged,
 * if allocation fails. */
bool bm_rows_reserve(struct bm_rows *rows, size_t extra_count);

/* Returns a borrowed subarray of the sorted rows: those with start <= key[0] < end. */
struct bm_rows bm_rows_find_range(const struct bm_rows *rows, uint64_t start, uint64_t end);

/* Sorts rows by key in place, on at most threads threads, and merges equal keys by summing count and
 * extra. */
void bm_rows_combine(struct bm_rows *rows, unsigned threads);
/* Merges the sorted rows of part, which it overwrites, into the sorted rows of sum in linear time.
 * extra_is_time is as for bm_row_add(). Returns false if allocation fails. */
[[nodiscard]] bool bm_rows_merge(struct bm_rows *sum, struct bm_rows *part, bool extra_is_time);
