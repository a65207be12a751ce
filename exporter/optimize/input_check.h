/* input_check.h: rejects the binaries that BOLT cannot optimize correctly. */
#pragma once
#include "exporter/elf/elf_file.h"

/* Returns 0 if file is a valid input of BOLT, or -ENOEXEC with the cause and the remedy in err. updates_dwarf
 * is whether BOLT will rewrite the debug information. */
[[nodiscard]] int bm_bolt_check_input(const struct bm_elf *file, bool updates_dwarf, struct bm_error *err);
