/* bolt_options.h: llvm-bolt's options: the defaults, and those that the user adds. An option has one or two
 * dashes. Each list of options is NULL-terminated. */
#pragma once
#include "common/vec.h"

typedef BM_VEC(const char *) bm_argument_vec;

/* Returns the first of user_options that would replace BOLT's profile, output or log, or NULL. */
const char *bm_bolt_find_reserved_option(const char *const *user_options);
/* Returns whether user_options make BOLT remove the debug information instead of updating it. */
bool bm_bolt_discards_dwarf(const char *const *user_options);
/* Appends to arguments the defaults for BOLT's major version that user_options do not set, and then
 * user_options. Returns false if out of memory. */
[[nodiscard]] bool bm_bolt_append_options(bm_argument_vec *arguments, uint64_t version, bool has_dwarf,
					  const char *const *user_options);
