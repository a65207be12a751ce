/* query.h: parses query parameters. An empty value, as an HTML form submits it, is treated as absent. */
#pragma once
#include "aggregator/store/window_name.h"
#include "common/error.h"
#include "common/profile/identity.h"

/* The window filters come first. */
enum bm_query_parameter {
	BM_QUERY_SINCE,
	BM_QUERY_UNTIL,
	BM_QUERY_HOST,
	BM_QUERY_SERVICE,
	BM_QUERY_FILTER_COUNT,
	BM_QUERY_FORMAT = BM_QUERY_FILTER_COUNT,
	BM_QUERY_FILE,
	BM_QUERY_GCC,
	BM_QUERY_PLAIN,
	BM_QUERY_TARGET,
	BM_QUERY_PARAMETER_COUNT,
};

extern const char *const bm_query_names[BM_QUERY_PARAMETER_COUNT];

struct bm_query {
	size_t parameter_count; /* The route accepts this number of leading parameters. */
	const char *values[BM_QUERY_PARAMETER_COUNT];
	bool is_given[BM_QUERY_PARAMETER_COUNT];
	struct bm_window_filter filter;
	struct bm_identity target;
};

/* Adds the parameter name to query. value may be NULL, and must outlive query. Returns 0, or -EINVAL for an
 * unknown, repeated or invalid parameter. */
int bm_query_add(struct bm_query *query, const char *name, const char *value, struct bm_error *err);

/* Parses path as SERVICE/profiles/FILE_NAME, after all parameters have been added. Sets the service filter of
 * query, and points *file_name into path. Returns 0, -ENOENT if path has another form, or -EINVAL. */
int bm_query_parse_service_path(struct bm_query *query, const char *path, const char **file_name,
				struct bm_error *err);
