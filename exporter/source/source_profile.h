/* source_profile.h: the counts of a binary by function, inline stack and line, as compilers read them.
 *
 * An instance is a function, or a copy of one inlined at a location of another instance. A location has the
 * line offset from the instance's declaration, modulo 2^16, in its high 32 bits, and the discriminator in its
 * low 32 bits. With pseudo probes, the probe's index replaces the line offset. The count of a line is that of
 * its most frequent instruction. The counts of clones and fragments are summed under the name of their
 * function. */
#pragma once
#include "exporter/profile/binary_profile.h"

/* The compiler that will read the profile. */
enum bm_source_dialect {
	BM_SOURCE_FOR_LLVM, /* Line 0 has a location too. */
	BM_SOURCE_FOR_GCC,  /* Without ranges, lines without samples are omitted. */
};

/* The meaning of the discriminators that LLVM wrote into a binary. */
enum bm_source_encoding {
	BM_ENCODING_BASE,	    /* a base discriminator of at most 16 bits, and a duplication factor */
	BM_ENCODING_FLOW_SENSITIVE, /* All 32 bits belong to the location. */
	BM_ENCODING_PROBES,	    /* That of a call holds the index of its pseudo probe. */
};

/* Returns the location with the given line offset or probe index, and discriminator. */
static inline uint64_t bm_source_make_location(uint32_t offset, uint32_t discriminator)
{
	return (uint64_t)offset << 32 | discriminator;
}

/* Returns the line offset or probe index of location. */
static inline uint32_t bm_source_get_offset(uint64_t location)
{
	return (uint32_t)(location >> 32);
}

struct bm_source_name {
	char *text; /* linkage name without clone suffixes; never empty */
	char *file; /* declaring file, or NULL; of several, the first in sort order */
	uint64_t hash;
	uint64_t first_time; /* of a sample in the function; 0 if there was none */
	uint64_t checksum;   /* of its control-flow graph; only with pseudo probes */
};

typedef BM_VEC(struct bm_source_name) bm_source_names;

/* Frees names and their strings, and leaves names empty. */
void bm_source_free_names(bm_source_names *names);

/* The parent ID of top-level functions. */
#define BM_SOURCE_ROOT UINT64_C(0)

/* The rows are sorted, and a name in a row is an index into names. The order is independent of the number of
 * threads. */
struct bm_source_profile {
	bm_source_names names; /* sorted by text */
	/* instance. count is the sum over its bytes, inlined code included. entry_count, for a top-level
	 * function, counts the branches to its entry. For an inlined one, extra holds LLVM's attributes. */
	struct bm_rows instances;
	struct bm_rows lines;	  /* line, without callee; count 0 means not executed */
	struct bm_rows targets;	  /* line, for direct and indirect calls; each has a row in lines */
	struct bm_rows entries;	  /* key: the address of a called function, its name */
	struct bm_rows positions; /* only in bm_source_locate_code() and bm_source_map_code() */
	struct bm_rows frames;	  /* only in bm_source_find_frames() */
	bool has_ranges;	  /* If false, the counts are of sampled instructions. */
	unsigned gcc;		  /* major version of the GCC with the most counts; 0 if there is none */
};

/* Frees profile. Accepts a zeroed or freed struct. */
void bm_source_free(struct bm_source_profile *profile);

/* An inlined instance shares the other ID bits with its top-level function, so their rows are contiguous. */
#define BM_SOURCE_LOW_BITS (UINT64_MAX >> 11)

/* Returns the ID of an instance: a hash of its inline stack, never BM_SOURCE_ROOT or UINT64_MAX. */
static inline uint64_t bm_source_hash_id(uint64_t parent, uint64_t location, uint64_t name_hash)
{
	uint64_t hash = bm_hash_u64(bm_hash_u64(parent ^ name_hash) + location) >> 1 | 1;

	return parent == BM_SOURCE_ROOT ? hash : (parent & ~BM_SOURCE_LOW_BITS) | (hash & BM_SOURCE_LOW_BITS);
}

/* Returns the ID of instance, a row of profile->instances. */
static inline uint64_t bm_source_get_id(const struct bm_source_profile *profile,
					const struct bm_row *instance)
{
	return bm_source_hash_id(instance->instance.parent, instance->instance.location,
				 profile->names.items[instance->instance.name].hash);
}

/* Returns the rows of table (instances, lines or targets) that belong to the ID instance or to
 * BM_SOURCE_ROOT. */
static inline struct bm_rows bm_source_get_rows(const struct bm_rows *table, uint64_t instance)
{
	return bm_rows_find_range(table, instance, instance + 1);
}

/* Returns the top-level functions, borrowed from profile->instances. */
static inline struct bm_rows bm_source_get_functions(const struct bm_source_profile *profile)
{
	return bm_source_get_rows(&profile->instances, BM_SOURCE_ROOT);
}

/* Returns a borrowed slice of profile that contains all rows within function and is faster to search. */
struct bm_source_profile bm_source_slice(const struct bm_source_profile *profile,
					 const struct bm_row *function);

/* The maximum nesting depth of instances. */
constexpr int BM_SOURCE_DEPTH_MAX = 1024;
