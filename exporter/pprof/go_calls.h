/* go_calls.h: the weighted calls from which the Go compiler chooses what to inline and devirtualize. */
#pragma once
#include "exporter/pprof/go_frames.h"
#include "exporter/source/address_counts.h"

/* Adds to encoder a sample of two frames, with only a call weight, for each caller, line and callee in
 * counts. Calls that were inlined are included, so that the next build inlines them again. Returns 0,
 * -ENODATA if a table is damaged, or -ENOMEM. */
[[nodiscard]] int bm_go_calls_write(const struct bm_address_counts *counts, unsigned threads,
				    struct bm_go_symbolizer *symbolizer, struct bm_pprof_encoder *encoder,
				    struct bm_error *err);
