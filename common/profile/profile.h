/* profile.h: the in-memory profile, which every reader produces and every exporter consumes.
 * It needs no binary file: a code location is a binary's identity plus an offset. */
#pragma once
#include "common/build_id.h"
#include "common/code_id.h"
#include "common/hash_map.h"
#include "common/profile/sharded_table.h"
#include "common/profile/statistics.h"
#include "common/vec.h"

struct bm_error;

/* A location has a binary number in its high bits and an offset in its low bits. Number 0 means no binary. */
constexpr int BM_OFFSET_BITS = 44;
constexpr int BM_BINARIES_MAX = 1 << (64 - BM_OFFSET_BITS);
#define BM_OFFSET_MASK ((UINT64_C(1) << BM_OFFSET_BITS) - 1)

/* Locations with binary number 0. The values are stored in files. */
enum bm_special_location {
	BM_LOCATION_NONE,     /* This word of the key is absent. */
	BM_UNMAPPED,	      /* a user address that no mapping covers */
	BM_UNMAPPED_KERNEL,   /* a kernel address that no mapping covers */
	BM_ANONYMOUS,	      /* in a mapping without a file */
	BM_LOCATION_EXTERNAL, /* See BM_TRACES. */
	BM_SPECIAL_LOCATION_COUNT,
};

static inline uint64_t bm_make_location(uint32_t binary, uint64_t offset)
{
	return (uint64_t)binary << BM_OFFSET_BITS | (offset & BM_OFFSET_MASK);
}

static inline uint32_t bm_location_get_binary(uint64_t location)
{
	return (uint32_t)(location >> BM_OFFSET_BITS);
}

static inline uint64_t bm_location_get_offset(uint64_t location)
{
	return location & BM_OFFSET_MASK;
}

/* The origin of a binary's offsets. The values are stored in files. */
enum bm_binary_kind {
	BM_BINARY_USER,	  /* the start of the file */
	BM_BINARY_KERNEL, /* the symbol that ends its path, as in "[kernel.kallsyms]_text" */
	BM_BINARY_MODULE, /* the start of its .text */
	/* Link-time addresses, from a text input that does not name its binary. They keep only their low
	 * BM_OFFSET_BITS bits. */
	BM_BINARY_ADDRESSES,
	BM_BINARY_KIND_COUNT,
};

static inline bool bm_is_kernel_kind(enum bm_binary_kind kind)
{
	return kind == BM_BINARY_KERNEL || kind == BM_BINARY_MODULE;
}

struct bm_binary {
	char *path; /* in the process's mount namespace; any bytes except NUL */
	struct bm_build_id build_id;
	enum bm_binary_kind kind;
	uint64_t code_id; /* see code_id.h; 0 if the input has none */
};

/* The values are stored in files. */
enum bm_table {
	/* View trace: a taken branch from source to target, then straight-line code up to the branch at
	 * range_end, which is BM_LOCATION_NONE if unknown. mispredictions counts those of the first branch.
	 * A range without a known branch has BM_LOCATION_NONE as source, or BM_LOCATION_EXTERNAL if it was
	 * entered from outside its function. Such a row does not count as a taken branch. */
	BM_TRACES,
	/* View site: a sampled instruction. first_time is the time of its first sample. */
	BM_IPS,
	/* View site: a conditional branch that was not taken, with its mispredictions. */
	BM_NOT_TAKEN,
	/* View access: an instruction that accessed data. */
	BM_ACCESSES,
	/* View walk_end: a walk that ended at address, before the full depth. reason is as in
	 * bm_sample_tag.end. range_start is the start of the straight-line code that led to address, or
	 * BM_LOCATION_NONE if that is in another binary. sample_count excludes repeated samples. */
	BM_WALK_ENDS,
	/* View site, with offset 0: what repeated samples, which are not measurements, added to a binary.
	 * count is in taken branches, and sample_count in IP samples. */
	BM_REPEATS,
	/* The keys of BM_IPS and BM_ACCESSES, for samples without branch stacks. count is the sum of their
	 * periods, and sample_count the number of samples with a known period. */
	BM_IP_PERIODS,
	BM_ACCESS_PERIODS,
	/* View context_node: a calling context, as context_tree.h defines it. count is 0. */
	BM_CONTEXTS,
	/* The next tables break down some of the counts above by the ID of a context. A location in another
	 * binary is BM_LOCATION_NONE.
	 * View context_range: straight-line code from start up to the branch at end. */
	BM_CONTEXT_RANGES,
	/* View context_branch: a call or unconditional jump, in the context before it. */
	BM_CONTEXT_BRANCHES,
	/* View context_sample: a sampled instruction. */
	BM_CONTEXT_IPS,
	BM_TABLE_COUNT,
};

constexpr int BM_CONTEXT_TABLE_COUNT = BM_TABLE_COUNT - BM_CONTEXTS;

/* Returns whether row, of BM_TRACES, includes a taken branch and not only a range. */
static inline bool bm_trace_has_branch(const struct bm_row *row)
{
	return row->trace.source != BM_LOCATION_NONE && row->trace.source != BM_LOCATION_EXTERNAL;
}

constexpr int BM_EVENT_NAME_SIZE = 128;

struct bm_profile {
	struct bm_sharded_table tables[BM_TABLE_COUNT];
	BM_VEC(struct bm_binary) binaries; /* Item 0 is a placeholder. */
	struct bm_hash_map binary_index;
	struct bm_stats stats;
	unsigned sources;		/* one bit for each enum bm_source */
	char event[BM_EVENT_NAME_SIZE]; /* the name of the sampled event; empty if unknown */
};

/* Returns an empty profile that the caller owns; NULL if allocation fails. */
struct bm_profile *bm_profile_new(void);
/* Frees profile, which may be NULL. */
void bm_profile_free(struct bm_profile *profile);

/* Appends a copy of binary to profile, without deduplication, and sets *number to its index. Returns 0,
 * -E2BIG or -ENOMEM. */
[[nodiscard]] int bm_profile_add_binary(struct bm_profile *profile, const struct bm_binary *binary,
					uint32_t *number, struct bm_error *err);

/* Merges part into sum, on at most threads threads, and always frees part. Returns 0 or -errno.
 * Binaries that were added by merging are deduplicated: two with equal kind and code ID are the same if their
 * build IDs are equal or, if neither has one, their paths. The path that sorts first is kept. */
[[nodiscard]] int bm_profile_merge(struct bm_profile *sum, struct bm_profile *part, unsigned threads,
				   struct bm_error *err);
/* Merges part into sum like bm_profile_merge(), and sets numbers[i] to the number in sum of binary i of
 * part. */
[[nodiscard]] int bm_profile_merge_with_map(struct bm_profile *sum, struct bm_profile *part, unsigned threads,
					    uint32_t *numbers, struct bm_error *err);

/* Returns the number of samples that were read and not dropped. */
uint64_t bm_profile_count_kept_samples(const struct bm_profile *profile);
/* Returns the name of the sample source, such as "ip" or "walk"; "mixed" for several, "none" for no
 * samples. */
const char *bm_profile_get_source_name(const struct bm_profile *profile);

/* Returns row with each binary number n replaced by numbers[n]. */
static inline struct bm_row bm_row_renumber(struct bm_row row, const uint32_t *numbers)
{
	for (size_t i = 0; i < BM_ROW_KEYS; i++)
		row.key[i] = bm_make_location(numbers[bm_location_get_binary(row.key[i])], row.key[i]);
	return row;
}
