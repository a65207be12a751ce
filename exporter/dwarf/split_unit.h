/* split_unit.h: opens the split unit of a skeleton unit, from a .dwp package or a .dwo file. Private to
 * compile_units.c. */
#pragma once
#include "exporter/dwarf/unit.h"

/* Opens the binary's archived package or BINARY.dwp, if there is one, as units->package. bm_units_free()
 * closes it. */
int bm_split_open_package(struct bm_units *units, unsigned threads, struct bm_error *err);

/* Opens the split unit dwo_name of unit->skeleton and sets the other fields of unit. On failure the unit
 * holds no resources. */
int bm_split_open(struct bm_unit *unit, const struct bm_units *units, const char *dwo_name,
		  struct bm_error *err);

/* Returns the offset of the range list of die, as dwarf_ranges() takes it; 0 if die has no list, -1 if the
 * attribute is corrupt. */
ptrdiff_t bm_split_get_range_list_offset(const struct bm_unit *unit, Dwarf_Die *die);
