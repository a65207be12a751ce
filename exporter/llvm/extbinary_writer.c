/* LLVM's extensible binary sample profile: a table of sections, whose numbers are in ULEB128. */
#include "exporter/llvm/sample_profile.h"
#include "exporter/llvm/summary.h"
#include "exporter/llvm/symbol_list.h"
#include "exporter/profile/format.h"

constexpr uint64_t MAGIC = 0x5350524f46343204;
constexpr uint64_t VERSION = 103;
constexpr size_t ULEB128_SIZE_MAX = 10;

/* In the order in which LLVM must read them. */
enum section_index {
	SUMMARY,
	NAMES,
	CONTEXTS,
	OFFSETS,
	BODIES,
	SYMBOLS,
	METADATA,
	SECTION_COUNT
};

static const uint64_t section_types[SECTION_COUNT] = {
	[SUMMARY] = 1, [NAMES] = 2,   [CONTEXTS] = 6, [OFFSETS] = 4,
	[BODIES] = 32, [SYMBOLS] = 3, [METADATA] = 5,
};

/* The flags that are specific to a section, which are stored in the high 32 bits. */
enum section_flag {
	SUMMARY_IS_FLOW_SENSITIVE = 4,
	SUMMARY_IS_PRE_INLINED = 16,
	NAMES_HAVE_UNIQUE_SUFFIX = 4,
	METADATA_HAS_CHECKSUMS = 1,
	METADATA_HAS_ATTRIBUTES = 2,
};

struct extbinary_writer {
	const struct bm_llvm_profile *profile;
	bm_bytes header, sections[SECTION_COUNT];
	uint64_t flags[SECTION_COUNT];
	uint32_t *name_positions; /* for each name: 1 + its index in the section, or 0 if it is unused */
	struct bm_hash_map name_hashes; /* the set of the used names */
	struct bm_rows counts;		/* of the written lines */
	bool has_failed;
};

static void write_number(struct extbinary_writer *writer, bm_bytes *bytes, uint64_t value)
{
	if (!bm_vec_reserve(bytes, ULEB128_SIZE_MAX)) {
		writer->has_failed = true;
		return;
	}
	for (; value >= 0x80; value >>= 7)
		bytes->items[bytes->count++] = (uint8_t)(value | 0x80);
	bytes->items[bytes->count++] = (uint8_t)value;
}

static void write_location(struct extbinary_writer *writer, bm_bytes *bytes, uint64_t location)
{
	write_number(writer, bytes, bm_source_get_offset(location));
	write_number(writer, bytes, (uint32_t)location);
}

static void write_name_index(struct extbinary_writer *writer, bm_bytes *bytes, size_t name)
{
	write_number(writer, bytes, writer->name_positions[name] - 1);
}

/* Marks the names that instance and its descendants use. */
static void mark_names(struct extbinary_writer *writer, const struct bm_source_profile *profile,
		       const struct bm_row *instance)
{
	uint64_t id = bm_source_get_id(profile, instance);
	struct bm_rows targets = bm_source_get_rows(&profile->targets, id),
		       calls = bm_source_get_rows(&profile->instances, id);

	writer->name_positions[instance->instance.name] = 1;
	bm_vec_each(target, &targets)
		writer->name_positions[target->line.callee] = 1;
	bm_vec_each(call, &calls)
		mark_names(writer, profile, call);
}

static void write_names(struct extbinary_writer *writer)
{
	const struct bm_source_profile *profile = &writer->profile->source;
	struct bm_rows functions = bm_source_get_functions(profile);
	bm_bytes *bytes = &writer->sections[NAMES];
	uint32_t name_count = 0;

	bm_vec_each(function, &functions) {
		struct bm_source_profile slice = bm_source_slice(profile, function);

		mark_names(writer, &slice, function);
	}
	for (size_t i = 0; i < profile->names.count; i++)
		if (writer->name_positions[i])
			writer->name_positions[i] = ++name_count;
	write_number(writer, bytes, name_count);
	for (size_t i = 0; i < profile->names.count; i++) {
		const struct bm_source_name *name = &profile->names.items[i];

		if (!writer->name_positions[i])
			continue;
		writer->flags[NAMES] |= strstr(name->text, ".__uniq.") ? NAMES_HAVE_UNIQUE_SUFFIX : 0;
		writer->has_failed |= !bm_vec_append(bytes, name->text, strlen(name->text) + 1) ||
				      !bm_hash_map_put(&writer->name_hashes, name->hash, 1);
	}
}

static void write_body(struct extbinary_writer *writer, const struct bm_source_profile *profile,
		       const struct bm_row *instance)
{
	uint64_t id = bm_source_get_id(profile, instance);
	struct bm_rows lines = bm_source_get_rows(&profile->lines, id),
		       targets = bm_source_get_rows(&profile->targets, id),
		       calls = bm_source_get_rows(&profile->instances, id);
	bm_bytes *bytes = &writer->sections[BODIES];

	write_name_index(writer, bytes, instance->instance.name);
	write_number(writer, bytes, instance->count);
	write_number(writer, bytes, lines.count);
	bm_vec_each(line, &lines) {
		struct bm_rows own_targets = bm_llvm_take_targets(&targets, line->line.location);

		bm_append_row(&writer->counts, .count = line->count);
		write_location(writer, bytes, line->line.location);
		write_number(writer, bytes, line->count);
		write_number(writer, bytes, own_targets.count);
		bm_vec_each(target, &own_targets) {
			write_name_index(writer, bytes, target->line.callee);
			write_number(writer, bytes, target->count);
		}
	}
	write_number(writer, bytes, calls.count);
	bm_vec_each(call, &calls) {
		write_location(writer, bytes, call->instance.location);
		write_body(writer, profile, call);
	}
}

static void write_metadata(struct extbinary_writer *writer, const struct bm_source_profile *profile,
			   const struct bm_row *instance)
{
	struct bm_rows calls = bm_source_get_rows(&profile->instances, bm_source_get_id(profile, instance));
	bm_bytes *bytes = &writer->sections[METADATA];

	write_name_index(writer, bytes, instance->instance.name);
	if (writer->flags[METADATA] & METADATA_HAS_CHECKSUMS)
		write_number(writer, bytes, profile->names.items[instance->instance.name].checksum);
	if (writer->flags[METADATA] & METADATA_HAS_ATTRIBUTES)
		write_number(writer, bytes,
			     instance->instance.parent == BM_SOURCE_ROOT ? 0 : instance->extra);
	write_number(writer, bytes, calls.count);
	bm_vec_each(call, &calls) {
		write_location(writer, bytes, call->instance.location);
		write_metadata(writer, profile, call);
	}
}

static void write_functions(struct extbinary_writer *writer)
{
	const struct bm_source_profile *profile = &writer->profile->source;
	struct bm_rows functions = bm_source_get_functions(profile);

	write_number(writer, &writer->sections[OFFSETS], functions.count);
	bm_vec_each(function, &functions) {
		struct bm_source_profile slice = bm_source_slice(profile, function);

		write_name_index(writer, &writer->sections[OFFSETS], function->instance.name);
		write_number(writer, &writer->sections[OFFSETS], writer->sections[BODIES].count);
		write_number(writer, &writer->sections[BODIES], function->entry_count);
		write_body(writer, &slice, function);
		if (writer->flags[METADATA])
			write_metadata(writer, &slice, function);
	}
}

static void write_summary(struct extbinary_writer *writer, unsigned threads)
{
	struct bm_rows functions = bm_source_get_functions(&writer->profile->source);
	struct bm_llvm_summary summary = bm_summary_compute(&writer->counts, threads);
	bm_bytes *bytes = &writer->sections[SUMMARY];
	uint64_t max_entry_count = 0;

	bm_vec_each(function, &functions)
		max_entry_count = MAX(max_entry_count, function->entry_count);
	write_number(writer, bytes, summary.total);
	write_number(writer, bytes, summary.max_count);
	write_number(writer, bytes, max_entry_count);
	write_number(writer, bytes, summary.record_count);
	write_number(writer, bytes, functions.count);
	write_number(writer, bytes, BM_SUMMARY_CUTOFF_COUNT);
	for (size_t i = 0; i < BM_SUMMARY_CUTOFF_COUNT; i++) {
		write_number(writer, bytes, summary.entries[i].cutoff);
		write_number(writer, bytes, summary.entries[i].min_count);
		write_number(writer, bytes, summary.entries[i].record_count);
	}
}

static void write_file(const struct extbinary_writer *writer, FILE *out)
{
	uint64_t table[1 + 4 * SECTION_COUNT] = { SECTION_COUNT },
			       offset = writer->header.count + sizeof(table);

	for (size_t i = 0; i < SECTION_COUNT; offset += writer->sections[i++].count) {
		uint64_t entry[] = { section_types[i], writer->flags[i] << 32, offset,
				     writer->sections[i].count };

		memcpy(&table[1 + 4 * i], entry, sizeof(entry));
	}
	fwrite(writer->header.items, 1, writer->header.count, out);
	fwrite(table, 1, sizeof(table), out);
	for (size_t i = 0; i < SECTION_COUNT; i++)
		if (writer->sections[i].count)
			fwrite(writer->sections[i].items, 1, writer->sections[i].count, out);
}

static int build_sections(struct extbinary_writer *writer, const struct bm_binary_profile *binary,
			  struct bm_error *err)
{
	const struct bm_llvm_profile *profile = writer->profile;

	writer->name_positions = calloc(profile->source.names.count, sizeof(*writer->name_positions));
	if (!writer->name_positions || !bm_rows_init(&writer->counts, profile->source.lines.count))
		return bm_fail_memory(err);
	writer->flags[SUMMARY] = (profile->is_flow_sensitive ? SUMMARY_IS_FLOW_SENSITIVE : 0) |
				 (profile->is_pre_inlined ? SUMMARY_IS_PRE_INLINED : 0);
	writer->flags[METADATA] = (profile->has_probes ? METADATA_HAS_CHECKSUMS : 0) |
				  (profile->is_pre_inlined ? METADATA_HAS_ATTRIBUTES : 0);
	write_number(writer, &writer->header, MAGIC);
	write_number(writer, &writer->header, VERSION);
	write_number(writer, &writer->sections[CONTEXTS], 0);
	write_names(writer);
	write_functions(writer);
	write_summary(writer, binary->threads);
	if (writer->has_failed)
		return bm_fail_memory(err);
	return bm_symbol_list_build(binary, &writer->name_hashes, &writer->sections[SYMBOLS], err);
}

int bm_llvm_extbinary_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct bm_llvm_profile profile;
	struct extbinary_writer writer = { .profile = &profile };
	int rc = bm_llvm_profile_build(binary, &profile, err) ?: build_sections(&writer, binary, err);

	if (!rc)
		write_file(&writer, *out);
	for (size_t i = 0; i < SECTION_COUNT; i++)
		bm_vec_free(&writer.sections[i]);
	bm_vec_free(&writer.header);
	free(writer.name_positions);
	bm_hash_map_free(&writer.name_hashes);
	bm_rows_free(&writer.counts);
	bm_source_free(&profile.source);
	return rc;
}
