/* report.h: the summary of a profile, as text and as JSON. The caller checks out for errors. */
#pragma once
#include "exporter/profile/diagnostics.h"

#include <stdio.h>

struct bm_hotspots;
struct bm_mapping_report;

/* Writes the statistics of profile and of the binaries in stats_list as text. */
void bm_report_write_text(const struct bm_profile *profile, const bm_binary_stats_vec *stats_list, FILE *out);
/* Writes the statistics of profile, stats_list, mapping and hotspots as JSON. The last two may be NULL. */
int bm_report_write_json(const struct bm_profile *profile, const bm_binary_stats_vec *stats_list,
			 const struct bm_mapping_report *mapping, const struct bm_hotspots *hotspots,
			 FILE *out, struct bm_error *err);
