/* label_references.h: finds the x86-64 functions that take the address of one of their own labels.
 * Such a function may jump to that address plus an offset from a table, as with GNU C's &&a - &&b. The
 * offsets have no relocations, so BOLT 16 to 22 break the function when they remove its padding. */
#pragma once
#include "exporter/elf/elf_file.h"

struct bm_logger;
struct bm_string_builder;

/* Sets the empty option to a -skip-funcs option for those functions of file, and warns about them. Leaves
 * option empty if there are none. The caller frees it. Fails only with -ENOMEM. */
[[nodiscard]] int bm_bolt_make_skip_option(const struct bm_elf *file, const struct bm_logger *logger,
					   struct bm_string_builder *option, struct bm_error *err);
