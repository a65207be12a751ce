/* go_frames.h: finds the source positions and the inlined calls of addresses in a Go binary. */
#pragma once
#include "common/go_table.h"
#include "exporter/pprof/encoder.h"

/* A decoded table: each value applies up to its end, from the end of the previous one. */
typedef BM_VEC(struct bm_go_value_range {
	uint64_t end;
	int32_t value;
}) bm_go_value_ranges;

/* Caches the tables of one function, so visit addresses in order. Initialize only table and path. */
struct bm_go_symbolizer {
	const struct bm_go_table *table;
	const char *path; /* of the binary, for messages */
	struct bm_go_function function;
	bm_go_value_ranges lines, files, inline_indices;
};

/* Frees the tables of symbolizer. */
void bm_go_symbolizer_free(struct bm_go_symbolizer *symbolizer);

/* Makes the function that contains address the current one. Returns 0, -ENOENT without a message if there is
 * none, -ENODATA if its tables are damaged, or -ENOMEM. */
[[nodiscard]] int bm_go_symbolizer_seek(struct bm_go_symbolizer *symbolizer, uint64_t address,
					struct bm_error *err);

/* Returns the index in the inline tree of the innermost inlined call at address, in the current function; a
 * negative value if there is none. */
int32_t bm_go_symbolizer_get_inline_index(const struct bm_go_symbolizer *symbolizer, uint64_t address);

/* Sets *frame to the innermost frame of address, in the current function. Sets *call_address to the call that
 * was inlined to produce that frame, or to 0. Returns 0, or -ENODATA if the inline tree is damaged. */
[[nodiscard]] int bm_go_symbolizer_get_frame(const struct bm_go_symbolizer *symbolizer, uint64_t address,
					     struct bm_pprof_frame *frame, uint64_t *call_address,
					     struct bm_error *err);

/* Appends the inline stack of address to frames; nothing if no Go function contains address. Omits wrappers,
 * as Go's runtime does, unless there is no other frame. Returns 0, -ENODATA or -ENOMEM. */
[[nodiscard]] int bm_go_symbolizer_read_stack(struct bm_go_symbolizer *symbolizer, uint64_t address,
					      bm_pprof_frames *frames, struct bm_error *err);

/* Returns the frame of the current function itself, at its start line. */
struct bm_pprof_frame bm_go_symbolizer_get_entry_frame(const struct bm_go_symbolizer *symbolizer);
