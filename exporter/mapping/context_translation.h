/* context_translation.h: produces the target's counts by calling context. */
#pragma once
#include "exporter/mapping/row_translation.h"

/* Adds the tables from BM_CONTEXTS on to translation->output. The mappings must have their calls. A context
 * starts again after a call that has no counterpart. Returns 0 or -errno. */
[[nodiscard]] int bm_contexts_translate(const struct bm_row_translation *translation, struct bm_error *err);
