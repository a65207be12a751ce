/* line_counter.h: attributes the counts of a function's bytes to its inline tree and line table. Private to
 * unit_reader.c. */
#pragma once
#include "exporter/source/call_path.h"
#include "exporter/source/declarations.h"

/* A function or an instance inlined into it. A parent precedes its children. */
struct inline_frame {
	struct bm_row row; /* of BM_RESULT_INSTANCES */
	uint64_t id;
	struct bm_declaration declaration;
	uint64_t copy; /* distinguishes frames with the same id, whose counts are summed */
	uint32_t parent;
	uint32_t call_line; /* in parent */
	bool is_used;
};

struct frame_range {
	uint64_t start, end;
	uint32_t frame;
};

/* The state of one thread while it reads a compile unit. */
struct unit_reader {
	struct bm_thread_result *result;
	const struct bm_source_input *input;
	struct bm_unit_stats *stats;
	struct bm_unit unit;
	const uint8_t *end; /* of the unit's DIEs */
	struct bm_name_context context;
	bool searches_types;
	struct bm_hash_map visited; /* set of function start addresses */
	/* Maps an abstract DIE and a variant to 1 + an index in cached_declarations. */
	struct bm_hash_map declaration_indices;
	BM_VEC(struct bm_declaration) cached_declarations;
	struct bm_hash_map line_indices; /* hash of a location and copy to 1 + index in BM_RESULT_LINES */
	bm_pc_ranges ranges;
	struct bm_call_path_finder path_finder;

	/* State of the current function. */
	bm_pc_ranges parts;
	BM_VEC(struct inline_frame) frames;
	BM_VEC(struct frame_range) frame_ranges; /* an enclosing range precedes its nested ranges */
	BM_VEC(uint32_t) frame_map;		 /* innermost frame of each byte of the current part */
	bool keeps_zeros;
};

/* Returns the location of line and discriminator in frame, as source_profile.h defines it. */
static inline uint64_t get_location(const struct unit_reader *reader, const struct inline_frame *frame,
				    uint64_t line, struct bm_discriminator discriminator)
{
	if (reader->input->encoding == BM_ENCODING_PROBES)
		return bm_source_make_location(discriminator.base, 0);
	return bm_source_make_location((line - frame->declaration.line) & 0xffff, discriminator.base);
}

/* Adds the rows of reader->frames to reader->result. If is_entry, branches to the first byte are the entry
 * count. Unless is_alias, call targets get the function's name. Returns false if out of memory. */
[[nodiscard]] bool bm_source_count_function(struct unit_reader *reader, bool is_entry, bool is_alias);

/* Returns the first nonzero line number at address; 0 if the line table has none. */
uint64_t bm_source_find_first_line(const struct unit_reader *reader, uint64_t address);
