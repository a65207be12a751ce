#include "exporter/target/mapped_profile.h"

#include "exporter/target/profiled_builds.h"

/* Below this matched share, the profile is too old to optimize with. */
constexpr double MATCHED_SHARE_WARNING = 0.7;

void bm_mapped_profile_free(struct bm_mapped_profile *mapped)
{
	bm_vec_each(build, &mapped->builds) {
		bm_mapping_result_free(&build->result);
		free(build->error);
	}
	bm_vec_free(&mapped->builds);
	bm_profile_free(mapped->profile);
	*mapped = (struct bm_mapped_profile){};
}

static struct bm_binary_stats sum_stats(const bm_binary_stats_vec *matches)
{
	struct bm_binary_stats sum = {};

	bm_vec_each(stats, matches)
		bm_binary_stats_add(&sum, stats);
	return sum;
}

/* Appends an entry for build in which no count is matched. Returns NULL if out of memory. */
static struct bm_mapped_build *add_entry(struct bm_mapped_profile *mapped,
					 const struct bm_profiled_build *build)
{
	struct bm_binary_stats sum = sum_stats(&build->matches);
	struct bm_mapping_result result = { .counts.total = (double)(sum.taken_branches ?: sum.ip_samples),
					    .uses_samples = !sum.taken_branches };

	return bm_vec_push(&mapped->builds,
			   (struct bm_mapped_build){ build->matches.items->binary, .result = result })
		       ? &mapped->builds.items[mapped->builds.count - 1]
		       : nullptr;
}

static int map_build(struct bm_build_mapping *mapping, const struct bm_profile *profile,
		     const struct bm_profiled_build *build, const struct bm_export_options *options,
		     struct bm_mapping_result *result, struct bm_error *err)
{
	if (build->error)
		return bm_fail(err, -ENOENT, "%s", build->error);

	struct bm_binary_profile binary = bm_export_make_profile(
		profile, build->is_target ? mapping->binary.file : &build->file, options);

	bm_profile_get_all_rows(profile, binary.tables);
	if (!options->format || !options->format->uses_contexts)
		binary.tables[BM_CONTEXTS].count = 0;

	int rc = bm_export_bind_profile(&binary, &build->matches, err)
			 ?: bm_mapping_add(mapping, &binary, result, err);

	bm_binary_profile_free(&binary);
	return rc;
}

/* Maps each build. One that options do not name is skipped if it is unusable, unless all are. */
static int map_builds(struct bm_mapped_profile *mapped, struct bm_build_mapping *mapping,
		      const struct bm_profile *profile, const bm_profiled_builds *builds,
		      const struct bm_export_options *options, struct bm_binary_stats *measured,
		      struct bm_error *err)
{
	size_t skipped_count = 0;
	int first_rc = 0;

	bm_vec_each(build, builds) {
		struct bm_mapped_build *entry = add_entry(mapped, build);
		int rc = entry ? map_build(mapping, profile, build, options, &entry->result, err)
			       : bm_fail_memory(err);
		struct bm_binary_stats sum = sum_stats(&build->matches);

		if (!rc) {
			bm_binary_stats_add(measured, &sum);
			continue;
		}
		if (rc == -ENOMEM || build->is_explicit)
			return rc;
		if (!(entry->error = strdup(err->message)))
			return bm_fail_memory(err);
		bm_mapping_result_free(&entry->result);
		/* The counts of another program are not lost counts of this one. */
		entry->result.counts.total =
			build->error ? (double)(sum.taken_branches ?: sum.ip_samples) : 0;
		entry->result.uses_samples = !sum.taken_branches;
		first_rc = first_rc ?: rc;
		skipped_count++;
	}
	if (skipped_count == builds->count)
		return bm_fail(err, first_rc, "%s", mapped->builds.items->error);
	bm_vec_each(entry, &mapped->builds)
		if (entry->error)
			bm_warn(options->logger, "skipped a profiled build: %s", entry->error);
	return 0;
}

/* Sets matches to the target's statistics, and records which of its counts exceed the measured ones. */
static int finish_profile(struct bm_profile *profile, const struct bm_binary_stats *measured,
			  bm_binary_stats_vec *matches, struct bm_error *err)
{
	int rc = bm_binary_stats_collect(profile, matches, err);

	if (rc || !matches->count)
		return rc
			       ?: bm_fail(err, -ENODATA, "%s: no count could be mapped to it",
					  profile->binaries.items[1].path);

	struct bm_binary_stats *stats = matches->items;
	struct bm_table_writer *writer = bm_table_writer_open(&profile->tables[BM_REPEATS], 1);

	if (!writer)
		return bm_fail_memory(err);
	stats->repeated_branches =
		stats->taken_branches - MIN(stats->taken_branches, bm_get_measured_branches(measured));
	stats->repeated_samples =
		stats->ip_samples - MIN(stats->ip_samples, bm_get_measured_samples(measured));
	bm_table_writer_add(writer, &(struct bm_row){ .site.address = bm_make_location(stats->number, 0),
						      .count = stats->repeated_branches,
						      .sample_count = stats->repeated_samples });
	return bm_table_writer_close(writer) ? 0 : bm_fail_memory(err);
}

static int map_profile(struct bm_mapped_profile *mapped, const struct bm_profile *profile,
		       const struct bm_elf *target, const bm_profiled_builds *builds,
		       const struct bm_export_options *options, bm_binary_stats_vec *matches,
		       struct bm_error *err)
{
	struct bm_binary_stats measured = {};
	struct bm_build_mapping mapping;
	int rc = bm_mapping_open(&mapping, target, options->threads, err);

	rc = rc ?: map_builds(mapped, &mapping, profile, builds, options, &measured, err);
	mapped->profile = mapping.profile;
	mapping.profile = nullptr;
	bm_mapping_close(&mapping);
	rc = rc ?: finish_profile(mapped->profile, &measured, matches, err);
	if (!rc) {
		mapped->profile->stats = profile->stats;
		memcpy(mapped->profile->event, profile->event, sizeof(profile->event));
	}
	return rc;
}

static void sum_counts(struct bm_mapped_profile *mapped)
{
	mapped->uses_samples = true;
	bm_vec_each(build, &mapped->builds)
		mapped->uses_samples &= build->result.uses_samples || build->error;
	bm_vec_each(build, &mapped->builds) {
		if (build->result.uses_samples != mapped->uses_samples)
			continue;
		mapped->counts.total += build->result.counts.total;
		mapped->counts.exact += build->result.counts.exact;
		mapped->counts.approximate += build->result.counts.approximate;
	}
}

static void log_summary(const struct bm_mapped_profile *mapped, const struct bm_elf *target,
			const struct bm_export_options *options)
{
	const struct bm_match_counts *counts = &mapped->counts;
	double percent = 100 / MAX(counts->total, 1);
	size_t build_count = 0;

	bm_vec_each(build, &mapped->builds)
		build_count += !build->error;
	bm_warn(options->info_logger,
		"mapped %zu build%s to %s: %.1f%% of the counts matched exactly, %.1f%% approximately, %.1f%% not at all",
		build_count, build_count == 1 ? "" : "s", target->path, counts->exact * percent,
		counts->approximate * percent, bm_match_counts_get_unmatched(counts) * percent);
	if (counts->exact + counts->approximate < MATCHED_SHARE_WARNING * counts->total)
		bm_warn(options->logger,
			"%s: only %.0f%% of the counts match it; profile a more recent build", target->path,
			floor((counts->exact + counts->approximate) * percent));
}

int bm_mapped_profile_create(struct bm_mapped_profile *mapped, const struct bm_profile *profile,
			     const struct bm_elf *target, const struct bm_export_options *options,
			     bm_binary_stats_vec *matches, struct bm_error *err)
{
	bm_profiled_builds builds = {};
	int rc = bm_profiled_builds_find(&builds, profile, target, options, err);

	if (!rc && builds.count == 1 && builds.items->is_target) {
		struct bm_mapped_build *entry = add_entry(mapped, builds.items);

		if (entry && bm_vec_append(matches, builds.items->matches.items, builds.items->matches.count))
			entry->result.counts.exact = entry->result.counts.total;
		else
			rc = bm_fail_memory(err);
	} else if (!rc) {
		rc = map_profile(mapped, profile, target, &builds, options, matches, err);
	}
	bm_profiled_builds_free(&builds);
	sum_counts(mapped);
	if (!rc && mapped->profile)
		log_summary(mapped, target, options);
	return rc;
}
