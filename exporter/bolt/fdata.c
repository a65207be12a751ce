/* BOLT's fdata: a line for each edge or sampled instruction, by function name and offset. */
#include "exporter/bolt/bolt_profile.h"
#include "exporter/profile/format.h"
#include "exporter/profile/parallel_writer.h"

/* BOLT reads counts as signed. */
static void write_count(uint64_t count, char separator, FILE *out)
{
	bm_emit_number(MIN(count, INT64_MAX), separator, out);
}

static bool write_part(void *context, size_t index, FILE *out)
{
	const struct bm_bolt_profile *profile = context;
	bool ok = true;

	bm_vec_each(edge, &profile->parts[index].edges) {
		ok &= bm_bolt_write_location(&profile->names, edge->source.function, edge->source.offset,
					     false, out);
		if (!profile->counts.samples.count) {
			ok &= bm_bolt_write_location(&profile->names, edge->target.function,
						     edge->target.offset, false, out);
			write_count(edge->mispredictions, ' ', out);
		}
		write_count(edge->count, '\n', out);
	}
	return ok;
}

static struct bm_bolt_location locate_instruction(const struct bm_bolt_profile *profile, uint64_t address)
{
	return bm_bolt_translate_address(&profile->disasm, &profile->bat,
					 bm_disasm_find_function(&profile->disasm, nullptr, address), address,
					 BM_BAT_TARGET);
}

/* BOLT ignores accesses to the heap and the stack. */
static bool is_static_access(struct bm_row *row, const void *context)
{
	return bm_is_internal(row->access.data) &&
	       locate_instruction(context, row->access.instruction).function;
}

static int write_accesses(struct bm_bolt_profile *profile, FILE *out, struct bm_error *err)
{
	struct bm_rows accesses;
	int rc = bm_binary_read_rows(profile->binary, BM_ACCESSES, is_static_access, profile, &accesses, err);

	bm_vec_each(row, &accesses) {
		struct bm_bolt_location location = locate_instruction(profile, row->access.instruction);

		if (!bm_bolt_write_location(&profile->names, location.function, location.offset, true, out) ||
		    !bm_bolt_write_data_location(&profile->names, row->access.data, out))
			rc = bm_fail_memory(err);
		write_count(row->count, '\n', out);
	}
	profile->stats.memory_line_count = accesses.count;
	bm_rows_free(&accesses);
	return rc;
}

int bm_bolt_fdata_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct bm_bolt_profile profile;
	int rc = bm_bolt_profile_read(&profile, binary, err);

	if (rc)
		return rc;
	/* llvm-bolt accepts the two header lines only in this order. */
	if (profile.counts.samples.count)
		bm_bolt_write_event(binary->profile->event, "no_lbr", *out);
	if (profile.bat.tables.count)
		fputs("boltedcollection\n", *out);
	rc = bm_emit_parts(profile.part_count, write_part, &profile, binary->threads, *out, err);
	rc = rc ?: write_accesses(&profile, *out, err);
	if (!rc)
		bm_mismatch_log_stats(&profile.stats, binary);
	bm_bolt_profile_free(&profile);
	return rc;
}
