/* binary_profile.h: one binary's part of a profile, translated to that binary's link-time addresses. */
#pragma once
#include "common/error.h"
#include "common/profile/binary_partition.h"
#include "exporter/elf/functions.h"
#include "exporter/profile/counting.h"
#include "exporter/profile/diagnostics.h"

/* Sentinel addresses, greater than every address in a binary. */
#define BM_ADDRESS_EXTERNAL UINT64_MAX
#define BM_ADDRESS_KERNEL (UINT64_MAX - 1) /* only for a binary that is not itself part of the kernel */
/* The source of a trace that is a range without a branch: the translations of BM_LOCATION_NONE and
 * BM_LOCATION_EXTERNAL. */
#define BM_ORIGIN_NONE (UINT64_MAX - 2)
#define BM_ORIGIN_EXTERNAL (UINT64_MAX - 3)

/* Maps size bytes starting at location to the addresses starting at address. */
typedef BM_VEC(struct bm_address_mapping { uint64_t location, address, size; }) bm_address_mappings;

/* A binary's counts, sorted by kind; see bm_branch_counts_read(). */
struct bm_branch_counts {
	struct bm_rows branches;  /* view branch, with mispredictions; 0 for an external end */
	struct bm_rows not_taken; /* view branch, source only; count is 0 if there are ranges */
	struct bm_rows ranges;	  /* view range; start and end are internal */
	struct bm_rows samples;	  /* view site; only if the other tables are empty */
	bm_functions functions;
};

/* Frees and zeroes counts. Accepts a zeroed one. */
void bm_branch_counts_free(struct bm_branch_counts *counts);

/* The traces that bm_completion_apply() inferred. */
struct bm_inferred {
	struct bm_row *rows;   /* owned; the last span of the traces, or NULL if nothing was inferred */
	uint64_t branch_count; /* whose source is in the binary */
	uint64_t range_count;
	size_t function_count;
	/* Owned, or NULL: the sorted measured counts, which the first bm_branch_counts_read() takes over to
	 * avoid a second sort. */
	struct bm_branch_counts *measured;
};

struct bm_binary_profile {
	const struct bm_profile *profile;
	const struct bm_elf *file;
	struct bm_row_spans tables[BM_TABLE_COUNT];
	unsigned threads;
	const struct bm_logger *logger;
	const struct bm_logger *info_logger; /* for export statistics */
	bool is_plain;			     /* Write only measured counts. */
	bool uses_ip_samples;		     /* Write IP samples even if there are branches. */
	/* The target GCC major version, or else the gcov file version. 0 derives it from the binary. */
	unsigned gcc_version, gcov_version;

	/* Set by bm_binary_profile_bind(). */
	struct bm_binary_stats total;
	bool in_kernel;
	const bm_binary_stats_vec *matches;
	bm_address_mappings code_mappings, load_mappings; /* executable segments; all loadable segments */
	struct bm_rows reclassified; /* storage for the tables in which fall-throughs were reclassified */

	struct bm_inferred inferred; /* not included in total */
};

/* Returns the fraction of binary's taken branches that was inferred. */
static inline double bm_binary_get_inferred_fraction(const struct bm_binary_profile *binary)
{
	double inferred_count = (double)binary->inferred.branch_count;

	return inferred_count ? inferred_count / (inferred_count + (double)binary->total.taken_branches) : 0;
}

/* Returns the fraction of binary's taken branches or, if it has none, of its IP samples that is neither
 * inferred nor repeated. */
double bm_binary_get_measured_fraction(const struct bm_binary_profile *binary);

/* Maps the profiled binaries in matches, which must outlive binary, to the segments of binary->file. The
 * caller calls bm_binary_profile_free() after success. Returns 0 or -errno (-ESTALE: a kernel's base symbol
 * is missing). */
[[nodiscard]] int bm_binary_profile_bind(struct bm_binary_profile *binary, const bm_binary_stats_vec *matches,
					 struct bm_error *err);
/* Frees the mappings and rows that binary owns. Accepts an unbound or already freed binary. */
void bm_binary_profile_free(struct bm_binary_profile *binary);

/* Appends rows, whose keys are addresses, to the traces of the bound binary, which takes ownership. Call it
 * at most once. */
void bm_binary_add_inferred(struct bm_binary_profile *binary, struct bm_row *rows, size_t row_count);

/* Returns the address of location in mappings, or else BM_ADDRESS_EXTERNAL or BM_ADDRESS_KERNEL. */
static inline uint64_t bm_binary_map_location(const struct bm_binary_profile *binary,
					      const bm_address_mappings *mappings, uint64_t location)
{
	bm_vec_each(mapping, mappings)
		if (location - mapping->location < mapping->size)
			return mapping->address + (location - mapping->location);

	bool is_kernel =
		location == BM_UNMAPPED_KERNEL ||
		bm_is_kernel_kind(binary->profile->binaries.items[bm_location_get_binary(location)].kind);

	return is_kernel && !binary->in_kernel ? BM_ADDRESS_KERNEL : BM_ADDRESS_EXTERNAL;
}

/* Returns the address of location in binary's code, or else BM_ADDRESS_EXTERNAL or BM_ADDRESS_KERNEL. */
static inline uint64_t bm_binary_get_address(const struct bm_binary_profile *binary, uint64_t location)
{
	return bm_binary_map_location(binary, &binary->code_mappings, location);
}

/* Returns the location that mappings map to address; for a sentinel, the corresponding special location. */
uint64_t bm_get_location(const bm_address_mappings *mappings, uint64_t address);

/* Returns whether address is in the binary, that is, not a sentinel. */
static inline bool bm_is_internal(uint64_t address)
{
	return address < BM_ORIGIN_EXTERNAL;
}

/* Returns whether the trace in row, whose keys are addresses, starts with a taken branch. */
static inline bool bm_is_branch(const struct bm_row *row)
{
	return row->trace.source != BM_ORIGIN_NONE && row->trace.source != BM_ORIGIN_EXTERNAL;
}

/* Transforms row, whose keys are addresses, in place. Returns false to skip it. */
typedef bool bm_row_filter(struct bm_row *row, const void *context);

/* Initializes rows with the rows of table that have a key in binary and pass filter (NULL: all), translated
 * to addresses, sorted and combined; the caller frees them. IP and memory samples are weighted by their
 * periods. The data address of an access may be in any loadable segment. On failure returns -errno (-ESTALE:
 * too many locations are outside the code) and leaves rows zeroed. */
[[nodiscard]] int bm_binary_read_rows(const struct bm_binary_profile *binary, enum bm_table table,
				      bm_row_filter *filter, const void *context, struct bm_rows *rows,
				      struct bm_error *err);
