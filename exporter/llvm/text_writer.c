/* LLVM's text sample profile: a function, then its lines and inlined calls, indented by their depth. */
#include "exporter/llvm/sample_profile.h"
#include "exporter/profile/format.h"
#include "exporter/profile/parallel_writer.h"

constexpr int FUNCTIONS_PER_PART = 32;

static void write_count(char prefix, uint64_t count, FILE *out)
{
	char text[BM_EMIT_ROW_BYTES] = { prefix };

	fwrite_unlocked(text, 1, (size_t)(bm_emit_decimal(text + 1, count, 0) - 1 - text), out);
}

static void write_indent(unsigned depth, FILE *out)
{
	while (depth--)
		putc_unlocked(' ', out);
}

static void write_location(uint64_t location, unsigned depth, FILE *out)
{
	write_indent(depth - 1, out);
	write_count(' ', bm_source_get_offset(location), out);
	if ((uint32_t)location)
		write_count('.', (uint32_t)location, out);
	putc_unlocked(':', out);
}

static void write_metadata(const char *key, uint64_t value, unsigned depth, FILE *out)
{
	write_indent(depth, out);
	fputs_unlocked(key, out);
	write_count(' ', value, out);
	putc_unlocked('\n', out);
}

static void write_lines(const struct bm_source_profile *profile, uint64_t instance, unsigned depth, FILE *out)
{
	struct bm_rows lines = bm_source_get_rows(&profile->lines, instance),
		       targets = bm_source_get_rows(&profile->targets, instance);

	bm_vec_each(line, &lines) {
		struct bm_rows own_targets = bm_llvm_take_targets(&targets, line->line.location);

		write_location(line->line.location, depth, out);
		write_count(' ', line->count, out);
		bm_vec_each(target, &own_targets) {
			putc_unlocked(' ', out);
			fputs_unlocked(profile->names.items[target->line.callee].text, out);
			write_count(':', target->count, out);
		}
		putc_unlocked('\n', out);
	}
}

static void write_instance(const struct bm_source_profile *profile, const struct bm_row *instance,
			   unsigned depth, FILE *out)
{
	const struct bm_source_name *name = &profile->names.items[instance->instance.name];
	uint64_t id = bm_source_get_id(profile, instance);
	struct bm_rows calls = bm_source_get_rows(&profile->instances, id);

	if (depth) {
		write_location(instance->instance.location, depth, out);
		putc_unlocked(' ', out);
	}
	fputs_unlocked(name->text, out);
	write_count(':', instance->count, out);
	if (!depth)
		write_count(':', instance->entry_count, out);
	putc_unlocked('\n', out);
	write_lines(profile, id, depth + 1, out);
	bm_vec_each(call, &calls)
		write_instance(profile, call, depth + 1, out);
	/* Each metadata line resets the attributes, so they are last. */
	if (name->checksum)
		write_metadata("!CFGChecksum:", name->checksum, depth + 1, out);
	if (depth && instance->extra)
		write_metadata("!Attributes:", instance->extra, depth + 1, out);
}

static bool write_part(void *profile, size_t index, FILE *out)
{
	struct bm_rows functions = bm_source_get_functions(profile);

	for (size_t i = index * FUNCTIONS_PER_PART;
	     i < MIN((index + 1) * FUNCTIONS_PER_PART, functions.count); i++) {
		struct bm_source_profile slice = bm_source_slice(profile, &functions.items[i]);

		write_instance(&slice, &functions.items[i], 0, out);
	}
	return true;
}

int bm_llvm_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct bm_llvm_profile profile;
	int rc = bm_llvm_profile_build(binary, &profile, err);

	if (!rc && profile.is_flow_sensitive)
		bm_warn(binary->logger,
			"%s: the text format cannot mark flow-sensitive discriminators; compile with -mllvm -profile-isfs, or write -f llvm-extbinary",
			binary->file->path);
	rc = rc
		     ?: bm_emit_parts(
				howmany(bm_source_get_functions(&profile.source).count, FUNCTIONS_PER_PART),
				write_part, &profile.source, binary->threads, *out, err);
	bm_source_free(&profile.source);
	return rc;
}
