/* encoder.h: writes a gzip-compressed pprof profile, one item at a time. IDs are consecutive from 1, as Parca
 * requires. After an allocation failure all calls are still valid, and bm_pprof_finish() reports it. */
#pragma once
#include "common/hash_map.h"
#include "exporter/elf/elf_file.h"

#include <stdio.h>
#include <zlib.h>

/* A position in a function or in an inlined instance of one. The strings are borrowed. */
struct bm_pprof_frame {
	const char *name; /* the linkage name */
	const char *file; /* or NULL */
	uint32_t line, start_line;
	bool is_wrapper; /* The Go compiler generated the function. */
};

constexpr size_t BM_PPROF_INLINE_DEPTH_MAX = 1024;

/* The inline stack of an address, innermost frame first. */
typedef BM_VEC(struct bm_pprof_frame) bm_pprof_frames;

/* The values of one sample. */
struct bm_pprof_values {
	uint64_t sample_count;
	uint64_t call_weight; /* written only if the profile has call weights */
};

/* Must not be moved. */
struct bm_pprof_encoder {
	FILE *out;
	const struct bm_elf *file;
	z_stream deflater;
	bm_bytes pending;			     /* not compressed yet */
	struct bm_hash_map string_ids, function_ids; /* by hash of the contents */
	uint64_t location_count;
	bool has_call_weights, has_lines;
	bool is_out_of_memory;
};

/* Starts a profile of file, whose samples are of event. The caller must call bm_pprof_finish(). */
void bm_pprof_start(struct bm_pprof_encoder *encoder, const struct bm_elf *file, const char *event,
		    bool has_call_weights, FILE *out);
/* Completes the output, with binary_path as the name of the file, and frees encoder. Returns false if any
 * allocation has failed. The caller checks the stream for write errors. */
[[nodiscard]] bool bm_pprof_finish(struct bm_pprof_encoder *encoder, const char *binary_path);

/* Returns the ID of the function of frame, which it adds if it is new. */
uint64_t bm_pprof_add_function(struct bm_pprof_encoder *encoder, const struct bm_pprof_frame *frame);
/* Adds a location with the inline stack frames, and returns its ID. address is 0 if it is not in the file. */
uint64_t bm_pprof_add_location(struct bm_pprof_encoder *encoder, uint64_t address,
			       const bm_pprof_frames *frames);
/* Adds a location without an address, at line in the function with function_id, and returns its ID. */
uint64_t bm_pprof_add_line(struct bm_pprof_encoder *encoder, uint64_t function_id, uint32_t line);
/* Adds a sample whose stack is the depth items of location_ids, innermost first. */
void bm_pprof_add_sample(struct bm_pprof_encoder *encoder, const uint64_t *location_ids, size_t depth,
			 struct bm_pprof_values values);
