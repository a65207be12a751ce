#include "common/escape.h"
#include "exporter/report/report.h"

#include <inttypes.h>

/* Prints the nonzero counters of group. */
static void print_group(const struct bm_stats *totals, const char *group, const char *title, FILE *out)
{
	uint64_t sum = bm_stats_sum_group(totals, group);

	if (!sum)
		return;
	fprintf(out, "%-16s%12" PRIu64 "\n", title, sum);
	for (size_t i = 0; i < BM_STAT_COUNT; i++)
		if (totals->values[i] && !strcmp(bm_stat_info[i].group, group))
			fprintf(out, "%28" PRIu64 "  %s\n", totals->values[i], bm_stat_info[i].description);
}

static void print_binaries(const bm_binary_stats_vec *stats_list, FILE *out)
{
	char id[BM_BUILD_ID_TEXT_SIZE];
	bool has_not_taken = false, has_memory = false;

	bm_vec_each(stats, stats_list) {
		has_not_taken |= stats->not_taken_branches > 0;
		has_memory |= stats->memory_samples > 0;
	}
	if (stats_list->count)
		fprintf(out, "\n%14s  %12s  %s%s%-16s  %s\n", "Taken branches", "IP samples",
			has_not_taken ? "   Not taken  " : "", has_memory ? "Memory samples  " : "",
			"Build ID", "Binary");
	bm_vec_each(stats, stats_list) {
		fprintf(out, "%14" PRIu64 "  %12" PRIu64 "  ", bm_get_measured_branches(stats),
			bm_get_measured_samples(stats));
		if (has_not_taken)
			fprintf(out, "%12" PRIu64 "  ", stats->not_taken_branches);
		if (has_memory)
			fprintf(out, "%14" PRIu64 "  ", stats->memory_samples);
		fprintf(out, "%-16.16s  ", *bm_build_id_format(&stats->binary->build_id, id) ? id : "-");
		bm_write_escaped(out, *stats->binary->path ? stats->binary->path : "[unnamed]");
		fputc('\n', out);
	}
}

void bm_report_write_text(const struct bm_profile *profile, const bm_binary_stats_vec *stats_list, FILE *out)
{
	const struct bm_stats *totals = &profile->stats;

	fprintf(out, "%-16s%12s", "Source", bm_profile_get_source_name(profile));
	if (*profile->event) {
		fputs("  event ", out);
		bm_write_escaped(out, profile->event);
	}
	fprintf(out, "\n%-16s%12" PRIu64 "\n", "Samples", totals->values[BM_STAT_SAMPLES]);
	if (totals->values[BM_STAT_REPEATED_SAMPLES])
		fprintf(out, "%-16s%12" PRIu64 "\n", "Repeated", totals->values[BM_STAT_REPEATED_SAMPLES]);
	fprintf(out, "%-16s%12" PRIu64 "\n", "Counted", bm_profile_count_kept_samples(profile));
	print_group(totals, "dropped", "Dropped", out);
	print_group(totals, "lost", "Lost", out);
	print_group(totals, "trace_gaps", "Trace gaps", out);
	fprintf(out, "%-16s%12" PRIu64 "\n", "Branch entries", totals->values[BM_STAT_BRANCH_ENTRIES]);
	if (totals->values[BM_STAT_EMPTY_STACKS])
		fprintf(out, "%-16s%12" PRIu64 "\n", "Empty stacks", totals->values[BM_STAT_EMPTY_STACKS]);
	if (totals->values[BM_STAT_CALL_STACKS])
		fprintf(out, "%-16s%12" PRIu64 "\n", "Call stacks", totals->values[BM_STAT_CALL_STACKS]);
	print_group(totals, "skipped_entries", "Skipped", out);
	if (totals->values[BM_STAT_WALKS]) {
		fprintf(out, "%-16s%12" PRIu64 "\n", "Walks", totals->values[BM_STAT_WALKS]);
		fprintf(out, "%-16s%12.1f  taken branches\n", "Mean depth", bm_stats_get_mean_depth(totals));
		print_group(totals, "walk_ends", "Walks ended", out);
	}
	print_binaries(stats_list, out);
}
