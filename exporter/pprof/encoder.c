#include "exporter/pprof/encoder.h"

#include "common/escape.h"
#include "common/util.h"
#include "exporter/elf/clone_suffix.h"
#include "exporter/elf/demangle.h"
#include "proto/pprof.pb-c.h"

#include <xxhash.h>

constexpr size_t CHUNK_SIZE = 64 << 10;
constexpr int GZIP_WINDOW_BITS = MAX_WBITS + 16;
constexpr int DEFLATE_MEMORY_LEVEL = 8; /* zlib's default */

static void compress_pending(struct bm_pprof_encoder *encoder, int flush_mode)
{
	z_stream *deflater = &encoder->deflater;
	uint8_t output[CHUNK_SIZE / 4];

	deflater->next_in = encoder->pending.items;
	deflater->avail_in = (uInt)encoder->pending.count;
	do {
		deflater->next_out = output;
		deflater->avail_out = sizeof(output);
		deflate(deflater, flush_mode);
		fwrite(output, 1, sizeof(output) - deflater->avail_out, encoder->out);
	} while (!deflater->avail_out);
	encoder->pending.count = 0;
}

/* Concatenated protobuf messages merge, so each item is packed as its own profile. */
static void write_part(struct bm_pprof_encoder *encoder, Pprof__Profile part)
{
	part.base.descriptor = &pprof__profile__descriptor;

	size_t size = pprof__profile__get_packed_size(&part);

	encoder->is_out_of_memory |= !bm_vec_reserve(&encoder->pending, size);
	if (encoder->is_out_of_memory)
		return;
	encoder->pending.count +=
		pprof__profile__pack(&part, encoder->pending.items + encoder->pending.count);
	if (encoder->pending.count >= CHUNK_SIZE)
		compress_pending(encoder, Z_NO_FLUSH);
}

/* Sets *id to the ID of hash in ids, and assigns the next ID if it has none. Returns whether it is new. */
static bool assign_id(struct bm_pprof_encoder *encoder, struct bm_hash_map *ids, uint64_t hash, uint64_t *id)
{
	if ((*id = bm_hash_map_get(ids, hash)))
		return false;
	*id = ids->count + 1;
	encoder->is_out_of_memory |= !bm_hash_map_put(ids, hash, *id);
	return true;
}

static uint64_t hash_text(const char *text, uint64_t seed)
{
	return XXH3_64bits_withSeed(text, strlen(text), seed);
}

static bool is_printable_ascii(const char *text)
{
	while (*text >= ' ' && *text <= '~')
		text++;
	return !*text;
}

/* Returns the index of text in the string table. A protobuf string must be valid UTF-8. */
static int64_t add_string(struct bm_pprof_encoder *encoder, const char *text)
{
	uint64_t id;

	if (assign_id(encoder, &encoder->string_ids, hash_text(text, 0), &id)) {
		char *escaped = nullptr;

		if (!is_printable_ascii(text) && !(escaped = bm_escape_text(text)))
			encoder->is_out_of_memory = true;
		write_part(encoder,
			   (Pprof__Profile){ .n_string_table = 1,
					     .string_table = (char *[]){ escaped ?: (char *)text } });
		free(escaped);
	}
	return (int64_t)id - 1;
}

static Pprof__ValueType make_count_type(struct bm_pprof_encoder *encoder, const char *name)
{
	Pprof__ValueType type = PPROF__VALUE_TYPE__INIT;

	type.type_index = add_string(encoder, name);
	type.unit_index = add_string(encoder, "count");
	return type;
}

/* The Go compiler reads the type samples/count, so that type has the call weights. Viewers show the default
 * type, or else the last. */
void bm_pprof_start(struct bm_pprof_encoder *encoder, const struct bm_elf *file, const char *event,
		    bool has_call_weights, FILE *out)
{
	*encoder =
		(struct bm_pprof_encoder){ .out = out, .file = file, .has_call_weights = has_call_weights };
	encoder->is_out_of_memory =
		deflateInit2(&encoder->deflater, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW_BITS,
			     DEFLATE_MEMORY_LEVEL, Z_DEFAULT_STRATEGY) != Z_OK;
	add_string(encoder, "");

	bool is_time = !*event || strstr(event, "clock") || strstr(event, "cycles");
	Pprof__ValueType call_type = make_count_type(encoder, "samples");
	Pprof__ValueType sample_type = make_count_type(encoder, is_time ? "cpu" : "events");
	Pprof__ValueType *types[] = { &call_type, &sample_type };
	int64_t comment_index = add_string(encoder, event);

	write_part(encoder, (Pprof__Profile){ .n_sample_types = 1 + has_call_weights,
					      .sample_types = types + !has_call_weights,
					      .period_type = &sample_type,
					      .period = 1,
					      .n_comment_indices = comment_index != 0,
					      .comment_indices = &comment_index,
					      .default_sample_type_index = sample_type.type_index });
}

/* One mapping spans all code segments. */
static void write_mapping(struct bm_pprof_encoder *encoder, const char *binary_path)
{
	Pprof__Mapping mapping = PPROF__MAPPING__INIT;
	char build_id[BM_BUILD_ID_TEXT_SIZE];

	bm_vec_each(segment, &encoder->file->segments) {
		if (segment->is_code && !mapping.memory_limit) {
			mapping.memory_start = segment->address;
			mapping.file_offset = segment->offset;
		}
		if (segment->is_code)
			mapping.memory_limit = bm_add_sat(segment->address, segment->size);
	}
	mapping.id = 1;
	mapping.filename_index = add_string(encoder, binary_path);
	mapping.build_id_index = add_string(encoder, bm_build_id_format(&encoder->file->build_id, build_id));
	mapping.has_functions = true;
	mapping.has_filenames = mapping.has_line_numbers = mapping.has_inline_frames = encoder->has_lines;
	write_part(encoder,
		   (Pprof__Profile){ .n_mappings = 1, .mappings = (Pprof__Mapping *[]){ &mapping } });
}

bool bm_pprof_finish(struct bm_pprof_encoder *encoder, const char *binary_path)
{
	write_mapping(encoder, binary_path);
	if (!encoder->is_out_of_memory)
		compress_pending(encoder, Z_FINISH);
	deflateEnd(&encoder->deflater);
	bm_vec_free(&encoder->pending);
	bm_hash_map_free(&encoder->string_ids);
	bm_hash_map_free(&encoder->function_ids);
	return !encoder->is_out_of_memory;
}

uint64_t bm_pprof_add_function(struct bm_pprof_encoder *encoder, const struct bm_pprof_frame *frame)
{
	Pprof__Function function = PPROF__FUNCTION__INIT;
	const char *file = frame->file ?: "";
	uint64_t hash = hash_text(frame->name, hash_text(file, frame->start_line));

	if (!assign_id(encoder, &encoder->function_ids, hash, &function.id))
		return function.id;

	char *base_name = strndup(frame->name, bm_get_base_name_length(frame->name, BM_SUFFIX_UNIQUE));
	char *demangled = base_name ? bm_demangle_name(base_name) : nullptr;

	encoder->is_out_of_memory |= !demangled;
	function.name_index = add_string(encoder, demangled ?: "");
	function.system_name_index = add_string(encoder, frame->name);
	function.filename_index = add_string(encoder, file);
	function.start_line = frame->start_line;
	write_part(encoder,
		   (Pprof__Profile){ .n_functions = 1, .functions = (Pprof__Function *[]){ &function } });
	free(demangled);
	free(base_name);
	return function.id;
}

static uint64_t write_location(struct bm_pprof_encoder *encoder, uint64_t address, Pprof__Line **lines,
			       size_t line_count)
{
	Pprof__Location location = PPROF__LOCATION__INIT;

	location.id = ++encoder->location_count;
	location.mapping_id = 1;
	location.address = address;
	location.lines = lines;
	location.n_lines = line_count;
	write_part(encoder,
		   (Pprof__Profile){ .n_locations = 1, .locations = (Pprof__Location *[]){ &location } });
	return location.id;
}

static Pprof__Line make_line(struct bm_pprof_encoder *encoder, uint64_t function_id, uint32_t number)
{
	Pprof__Line line = PPROF__LINE__INIT;

	line.function_id = function_id;
	line.line = number;
	encoder->has_lines |= number != 0;
	return line;
}

uint64_t bm_pprof_add_location(struct bm_pprof_encoder *encoder, uint64_t address,
			       const bm_pprof_frames *frames)
{
	Pprof__Line lines[BM_PPROF_INLINE_DEPTH_MAX], *list[BM_PPROF_INLINE_DEPTH_MAX];
	size_t count = MIN(frames->count, BM_PPROF_INLINE_DEPTH_MAX);

	for (size_t i = 0; i < count; i++) {
		lines[i] = make_line(encoder, bm_pprof_add_function(encoder, &frames->items[i]),
				     frames->items[i].line);
		list[i] = &lines[i];
	}
	return write_location(encoder, address, list, count);
}

uint64_t bm_pprof_add_line(struct bm_pprof_encoder *encoder, uint64_t function_id, uint32_t line)
{
	Pprof__Line item = make_line(encoder, function_id, line);

	return write_location(encoder, 0, (Pprof__Line *[]){ &item }, 1);
}

void bm_pprof_add_sample(struct bm_pprof_encoder *encoder, const uint64_t *location_ids, size_t depth,
			 struct bm_pprof_values values)
{
	Pprof__Sample sample = PPROF__SAMPLE__INIT;
	int64_t list[] = { (int64_t)MIN(values.call_weight, INT64_MAX),
			   (int64_t)MIN(values.sample_count, INT64_MAX) };

	sample.location_ids = (uint64_t *)location_ids;
	sample.n_location_ids = depth;
	sample.values = list + !encoder->has_call_weights;
	sample.n_values = 1 + encoder->has_call_weights;
	write_part(encoder, (Pprof__Profile){ .n_samples = 1, .samples = (Pprof__Sample *[]){ &sample } });
}
