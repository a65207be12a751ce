/* inline_units.h: determines which functions the compiler can inline into each other. */
#pragma once
#include "common/hash_map.h"
#include "exporter/profile/binary_profile.h"

/* The unit of a function that may be inlined anywhere. */
constexpr uint64_t BM_ANY_UNIT = 0;

/* entries maps the address of a function to 1 + an index in units, which must be filled with BM_ANY_UNIT.
 * Sets each element to a number that identifies the compile unit of its functions. Leaves it unchanged if
 * that is unknown, or if binary was linked with LTO. symbols are those of binary. Fails only with -ENOMEM. */
[[nodiscard]] int bm_inline_units_read(const struct bm_binary_profile *binary, const bm_symbols *symbols,
				       const struct bm_hash_map *entries, uint64_t *units,
				       struct bm_error *err);

/* Returns whether a function of callee_unit can be inlined into one of caller_unit. */
static inline bool bm_can_inline(uint64_t caller_unit, uint64_t callee_unit)
{
	return caller_unit == callee_unit || caller_unit == BM_ANY_UNIT || callee_unit == BM_ANY_UNIT;
}
