/* pairing.h: finds the target's function for each selected function of a profiled build: by name, and then by
 * content and callers. */
#pragma once
#include "exporter/mapping/build.h"

/* Sets pair, short_name, is_compared and is_identical in both builds. Decodes the selected functions of the
 * profiled build, their pairs, and the callees of the pairs that are not identical. The result does not
 * depend on threads. Fails only with -ENOMEM. */
[[nodiscard]] int bm_pairing_run(struct bm_build *const builds[BM_SIDE_COUNT], unsigned threads,
				 struct bm_error *err);
