/* mapping_report.h: how much of a profile matched the target, for `report --target`. */
#pragma once
#include "exporter/report/terminal.h"

#include <jansson.h>

struct bm_mapping_report {
	const struct bm_export_target *target;
	/* The functions with the most unmatched counts, summed over the builds by name. Names are borrowed.
	 */
	BM_VEC(struct bm_unmatched_function) functions;
	double minimum; /* the required matched percentage */
};

/* Fills report with at most top functions. target must have been opened with is_target, and must outlive
 * report. The caller frees report->functions, also after a failure. Fails only with -ENOMEM. */
[[nodiscard]] int bm_mapping_report_init(struct bm_mapping_report *report,
					 const struct bm_export_target *target, size_t top, double minimum,
					 struct bm_error *err);

/* Returns the percentage of the counts that matched exactly or approximately, rounded to two decimals. */
double bm_mapping_report_get_matched(const struct bm_mapping_report *report);

/* Writes report as text. */
void bm_mapping_report_write_text(const struct bm_mapping_report *report, struct bm_terminal *term);
/* Returns report as a new JSON object; NULL if out of memory. */
json_t *bm_mapping_report_to_json(const struct bm_mapping_report *report);
