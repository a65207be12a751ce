/* code_map.h: the inline trees of a binary's sampled functions, and the source location of their code, from
 * pseudo probes or from debug information. */
#pragma once
#include "exporter/source/address_counts.h"
#include "exporter/source/source_profile.h"

/* The absent index of a frame, name, node or record. */
constexpr uint32_t BM_LLVM_NONE = UINT32_MAX;

/* A function, or an inlined copy of one. A parent precedes its children. */
struct bm_code_frame {
	uint32_t parent; /* or BM_LLVM_NONE */
	uint32_t name;
	uint64_t call_location; /* in parent */
	uint64_t size;		/* in bytes, without inlined callees; an estimate for probes */
	bool is_detached;	/* It was inlined at an unknown call site, so it has no parent. */
};

/* A probe or, without probes, an instruction. */
struct bm_code_site {
	uint64_t address, location;
	uint32_t frame;
	uint16_t factor; /* executions of the location per execution of the site */
	bool is_call;	 /* Always set for an instruction, which may be a tail call. */
};

struct bm_llvm_code_map {
	bm_source_names names; /* sorted by text */
	BM_VEC(struct bm_code_frame) frames;
	BM_VEC(struct bm_code_site) sites; /* sorted by address */
	struct bm_range_index site_index;
	struct bm_rows
		locations; /* line, with a frame as the instance: the distinct locations of its sites */
	struct bm_hash_map entry_names; /* maps the address of a function's entry to 1 + its name */
	bool has_probes;
};

/* Initializes map with the probes of the requested functions of counts->disasm. The caller frees map, also
 * after a failure. Returns 0 or -errno (-EBADMSG: corrupt probes). */
[[nodiscard]] int bm_code_map_read_probes(struct bm_llvm_code_map *map,
					  const struct bm_address_counts *counts, struct bm_error *err);
/* Initializes map from the debug information of the requested functions of counts->disasm, which must be
 * decoded. With pseudo probes, it gets only names and frames. The caller frees map, also after a failure.
 * Fails like bm_source_build(). */
[[nodiscard]] int bm_code_map_read_lines(struct bm_llvm_code_map *map, const struct bm_binary_profile *binary,
					 const struct bm_address_counts *counts, struct bm_error *err);
/* Builds site_index and locations from map->sites. Returns false if out of memory. */
[[nodiscard]] bool bm_code_map_index_sites(struct bm_llvm_code_map *map);
/* Frees and zeroes map. Accepts a zeroed one. */
void bm_code_map_free(struct bm_llvm_code_map *map);

/* Returns the index of the first site at or after address. */
static inline size_t bm_code_map_find_site(const struct bm_llvm_code_map *map, uint64_t address)
{
	return bm_range_index_find_lower_bound(&map->site_index, address);
}

/* Returns the first site at address that is a call; NULL if there is none. */
const struct bm_code_site *bm_code_map_find_call(const struct bm_llvm_code_map *map, uint64_t address);

/* Returns the name of the function whose entry is at address, or BM_LLVM_NONE. */
static inline uint32_t bm_code_map_get_callee(const struct bm_llvm_code_map *map, uint64_t address)
{
	return (uint32_t)(bm_hash_map_get(&map->entry_names, address) - 1);
}

/* Returns whether site is the probe of the entry block of its function. */
static inline bool bm_code_is_entry_probe(const struct bm_code_site *site)
{
	return bm_source_get_offset(site->location) == 1;
}

/* Returns a nonzero key that the fragments of function share, and 0 if function is NULL. */
uint64_t bm_code_get_function_key(const struct bm_function *function);
