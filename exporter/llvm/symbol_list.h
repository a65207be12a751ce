/* symbol_list.h: the functions that a profile covers. LLVM treats a listed function without counts as cold,
 * and one that is not listed as unknown. */
#pragma once
#include "exporter/profile/binary_profile.h"

#include "common/hash_map.h"

/* Appends to list the sorted, NUL-terminated names of the functions of binary, except those that ran but are
 * not in profiled_names, a set of the XXH3 hashes of names. Appends nothing if the counts may have been
 * mapped from another build, which lacks the new functions. Returns 0 or -errno. */
[[nodiscard]] int bm_symbol_list_build(const struct bm_binary_profile *binary,
				       const struct bm_hash_map *profiled_names, bm_bytes *list,
				       struct bm_error *err);
