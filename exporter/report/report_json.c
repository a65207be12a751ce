#include "exporter/report/hotspots.h"
#include "exporter/report/json.h"
#include "exporter/report/mapping_report.h"
#include "exporter/report/report.h"

#include <inttypes.h>

/* An ungrouped counter is always present. A group is always present, with only its nonzero counters. */
static int add_statistics(json_t *report, const struct bm_stats *stats)
{
	int failed = 0;

	for (size_t i = 0; i < BM_STAT_COUNT; i++) {
		const struct bm_stat_info *info = &bm_stat_info[i];

		if (*info->group && !json_object_get(report, info->group))
			failed |= json_object_set_new(report, info->group, json_object());

		json_t *group = *info->group ? json_object_get(report, info->group) : report;

		if (!*info->group || stats->values[i])
			failed |= json_object_set_new(group, info->name, bm_json_from_u64(stats->values[i]));
	}
	return failed;
}

int bm_report_write_json(const struct bm_profile *profile, const bm_binary_stats_vec *stats_list,
			 const struct bm_mapping_report *mapping, const struct bm_hotspots *hotspots,
			 FILE *out, struct bm_error *err)
{
	json_t *report = json_pack("{s:s, s:o, s:o}", "source", bm_profile_get_source_name(profile), "event",
				   bm_json_from_name(profile->event), "counted",
				   bm_json_from_u64(bm_profile_count_kept_samples(profile)));
	json_t *binaries = json_array();
	int failed = add_statistics(report, &profile->stats);
	char id[BM_BUILD_ID_TEXT_SIZE];

	failed |= json_object_set_new(report, "mean_depth",
				      json_real(bm_stats_get_mean_depth(&profile->stats)));
	bm_vec_each(stats, stats_list)
		failed |= json_array_append_new(
			binaries,
			json_pack("{s:o, s:s, s:o*, s:o, s:o, s:o, s:o, s:o, s:o}", "path",
				  bm_json_from_name(stats->binary->path), "build_id",
				  bm_build_id_format(&stats->binary->build_id, id), "code_id",
				  stats->binary->code_id ? json_sprintf("%016" PRIx64, stats->binary->code_id)
							 : nullptr,
				  "taken_branches", bm_json_from_u64(stats->taken_branches), "ip_samples",
				  bm_json_from_u64(stats->ip_samples), "not_taken_branches",
				  bm_json_from_u64(stats->not_taken_branches), "memory_samples",
				  bm_json_from_u64(stats->memory_samples), "measured_branches",
				  bm_json_from_u64(bm_get_measured_branches(stats)), "measured_samples",
				  bm_json_from_u64(bm_get_measured_samples(stats))));
	failed |= json_object_set_new(report, "binaries", binaries);
	if (mapping)
		failed |= json_object_set_new(report, "target", bm_mapping_report_to_json(mapping));
	if (hotspots)
		failed |= json_object_set_new(report, "code", bm_hotspots_to_json(hotspots));
	return bm_json_write(bm_json_discard_if(failed, report), out, err);
}
