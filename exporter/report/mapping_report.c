#include "exporter/report/mapping_report.h"

#include "exporter/report/json.h"

static int compare_by_name(const void *left, const void *right)
{
	const struct bm_unmatched_function *a = left, *b = right;

	return strcmp(a->name, b->name)
		       ?: (a->unmatched_count > b->unmatched_count) -
				  (a->unmatched_count < b->unmatched_count);
}

static int compare_by_unmatched(const void *left, const void *right)
{
	const struct bm_unmatched_function *a = left, *b = right;

	return (a->unmatched_count < b->unmatched_count) - (a->unmatched_count > b->unmatched_count)
		       ?: strcmp(a->name, b->name);
}

int bm_mapping_report_init(struct bm_mapping_report *report, const struct bm_export_target *target,
			   size_t top, double minimum, struct bm_error *err)
{
	auto functions = &report->functions;
	size_t kept_count = 0;

	*report = (struct bm_mapping_report){ target, .minimum = minimum };
	bm_vec_each(build, &target->mapped.builds)
		if (build->result.uses_samples == target->mapped.uses_samples &&
		    !bm_vec_append(functions, build->result.functions.items, build->result.functions.count))
			return bm_fail_memory(err);
	bm_vec_sort(functions, compare_by_name);
	bm_vec_each(function, functions) {
		struct bm_unmatched_function *last = kept_count ? &functions->items[kept_count - 1] : nullptr;

		if (last && !strcmp(last->name, function->name)) {
			last->unmatched_count += function->unmatched_count;
			last->is_paired |= function->is_paired;
		} else {
			functions->items[kept_count++] = *function;
		}
	}
	functions->count = kept_count;
	bm_vec_sort(functions, compare_by_unmatched);
	functions->count = MIN(kept_count, top);
	return 0;
}

static double to_percent(double count, double total)
{
	return total ? round(10000 * count / total) / 100 : 0;
}

/* Percentages with two decimals. */
struct match_shares {
	double exact, approximate, matched, unmatched;
};

/* Rounds the cumulative shares, so that the result sums to 100 unless there are no counts. */
static struct match_shares compute_shares(const struct bm_match_counts *counts)
{
	double exact = to_percent(counts->exact, counts->total);
	double matched = to_percent(counts->exact + counts->approximate, counts->total);

	return (struct match_shares){ exact, to_percent(matched - exact, 100), matched,
				      counts->total ? to_percent(100 - matched, 100) : 0 };
}

double bm_mapping_report_get_matched(const struct bm_mapping_report *report)
{
	return compute_shares(&report->target->mapped.counts).matched;
}

static const char *get_unit(bool uses_samples, bool is_json)
{
	if (uses_samples)
		return is_json ? "ip_samples" : "IP samples";
	return is_json ? "taken_branches" : "taken branches";
}

/* Returns the number of columns written. */
static size_t print_shares(const struct bm_match_counts *counts, FILE *out)
{
	struct match_shares shares = compute_shares(counts);

	return (size_t)fprintf(out, "%7.2f%% %11.2f%% %9.2f%% %14.0f  ", shares.exact, shares.approximate,
			       shares.unmatched, counts->total);
}

void bm_mapping_report_write_text(const struct bm_mapping_report *report, struct bm_terminal *term)
{
	const struct bm_mapped_profile *mapped = &report->target->mapped;
	char id[BM_BUILD_ID_TEXT_SIZE];

	bm_terminal_put_name(term, report->target->file.path,
			     (size_t)fprintf(term->out, "\nShare of the %s that matches ",
					     get_unit(mapped->uses_samples, false)));
	fprintf(term->out, "\n%8s %12s %10s %14s  Profiled build\n", "Exact", "Approximate", "Unmatched",
		"Count");
	bm_vec_each(build, &mapped->builds) {
		size_t used = print_shares(&build->result.counts, term->out);

		if (*bm_build_id_format(&build->binary->build_id, id))
			used += (size_t)fprintf(term->out, "%.8s ", id);
		if (build->error || build->result.uses_samples != mapped->uses_samples)
			used += (size_t)fprintf(term->out, build->error ? "(skipped) " : "(IP samples) ");
		bm_terminal_put_name(term, build->binary->path, used);
		fputc('\n', term->out);
	}
	if (mapped->builds.count > 1) {
		print_shares(&mapped->counts, term->out);
		fputs("all\n", term->out);
	}
	if (report->functions.count)
		fprintf(term->out, "\nHottest unmatched functions\n%8s  %-7s  Function\n", "Share", "State");
	bm_vec_each(function, &report->functions) {
		int used = fprintf(term->out, "%7.2f%%  %-7s  ",
				   to_percent(function->unmatched_count, mapped->counts.total),
				   function->is_paired ? "changed" : "missing");

		bm_terminal_put_symbol(term, &(struct bm_code_symbol){ function->name, .is_function = true },
				       (size_t)used);
		fputc('\n', term->out);
	}
}

/* Adds the members for counts to object, which it steals and returns. */
static json_t *add_shares(json_t *object, const struct bm_match_counts *counts, bool uses_samples)
{
	struct match_shares shares = compute_shares(counts);
	json_t *members =
		json_pack("{s:s, s:o, s:f, s:f, s:f}", "unit", get_unit(uses_samples, true), "count",
			  bm_json_from_u64((uint64_t)MIN(counts->total, 0x1p63)), "exact", shares.exact,
			  "approximate", shares.approximate, "unmatched", shares.unmatched);

	return bm_json_discard_if(json_object_update_new(object, members), object);
}

json_t *bm_mapping_report_to_json(const struct bm_mapping_report *report)
{
	const struct bm_mapped_profile *mapped = &report->target->mapped;
	json_t *builds = json_array(), *functions = json_array();
	double matched = bm_mapping_report_get_matched(report);
	char id[BM_BUILD_ID_TEXT_SIZE];

	bm_vec_each(build, &mapped->builds)
		builds = bm_json_append(
			builds, add_shares(json_pack("{s:o, s:s, s:o}", "path",
						     bm_json_from_name(build->binary->path), "build_id",
						     bm_build_id_format(&build->binary->build_id, id),
						     "error", bm_json_from_name(build->error)),
					   &build->result.counts, build->result.uses_samples));
	bm_vec_each(function, &report->functions)
		functions = bm_json_append(
			functions,
			bm_json_from_symbol(
				&(struct bm_code_symbol){ function->name, .is_function = true },
				json_pack("{s:f, s:s}", "share",
					  to_percent(function->unmatched_count, mapped->counts.total),
					  "state", function->is_paired ? "changed" : "missing")));
	return add_shares(json_pack("{s:o, s:s, s:f, s:f, s:b, s:o, s:o}", "path",
				    bm_json_from_name(report->target->file.path), "build_id",
				    bm_build_id_format(&report->target->file.build_id, id), "matched",
				    matched, "minimum", report->minimum, "passed", matched >= report->minimum,
				    "builds", builds, "unmatched_functions", functions),
			  &mapped->counts, mapped->uses_samples);
}
