#include "server/http/query.h"

#include "common/time_parser.h"

#include <stdio.h>

#define PROFILES_COMPONENT "/profiles/"

const char *const bm_query_names[] = { "since", "until", "host",  "service", "format",
				       "file",	"gcc",	 "plain", "target" };

static int parse_time(const char *name, const char *value, uint64_t *time, struct bm_error *err)
{
	uint64_t now = bm_read_clock(CLOCK_REALTIME) / BM_SECOND;
	char normalized[64] = "";

	/* An unescaped "+" in a time zone offset is decoded as a space. */
	if (strlen(value) < sizeof(normalized) && strchr(value, ' ')) {
		memcpy(normalized, value, strlen(value) + 1);
		*strrchr(normalized, ' ') = '+';
	}
	if (bm_time_parse(value, now, time) || bm_time_parse(normalized, now, time))
		return 0;
	return bm_fail(err, -EINVAL, "%s takes " BM_TIME_FORMATS ", not \"%.100s\"", name, value);
}

static int parse_filter(struct bm_window_filter *filter, enum bm_query_parameter parameter, const char *value,
			struct bm_error *err)
{
	const char *name = bm_query_names[parameter];

	if (parameter == BM_QUERY_HOST || parameter == BM_QUERY_SERVICE) {
		if (!bm_label_is_valid(value))
			return bm_fail(err, -EINVAL, "%s takes " BM_LABEL_RULE ", not \"%.100s\"", name,
				       value);
		char *label = parameter == BM_QUERY_HOST ? filter->labels.host : filter->labels.service;

		memcpy(label, value, strlen(value) + 1);
		return 0;
	}

	int rc = parse_time(name, value, parameter == BM_QUERY_SINCE ? &filter->since : &filter->until, err);

	if (!rc && (filter->until || parameter == BM_QUERY_UNTIL) && filter->since >= filter->until)
		return bm_fail(err, -EINVAL, "since must be before until");
	return rc;
}

int bm_query_add(struct bm_query *query, const char *name, const char *value, struct bm_error *err)
{
	enum bm_query_parameter parameter = 0;

	while (parameter < query->parameter_count && strcmp(name, bm_query_names[parameter]) != 0)
		parameter++;
	if (parameter == query->parameter_count) {
		bm_error_set(err, "unknown parameter \"%.100s\"; this path takes%s", name,
			     query->parameter_count ? "" : " none");
		for (size_t i = 0; i < query->parameter_count; i++)
			bm_error_set(err, "%s%s %s", err->message, i ? "," : "", bm_query_names[i]);
		return -EINVAL;
	}
	if (query->is_given[parameter])
		return bm_fail(err, -EINVAL, "the parameter \"%s\" is repeated", name);
	query->is_given[parameter] = true;
	query->values[parameter] = value && *value ? value : nullptr;
	if (parameter == BM_QUERY_TARGET && query->values[parameter] &&
	    !bm_identity_parse(value, &query->target))
		return bm_fail(
			err, -EINVAL,
			"target takes BUILD_ID or BUILD_ID-CODE_ID in hexadecimal, as `branchmill archive` prints it, not \"%.100s\"",
			value);

	bool is_filter = query->values[parameter] && parameter < BM_QUERY_FILTER_COUNT;

	return is_filter ? parse_filter(&query->filter, parameter, value, err) : 0;
}

int bm_query_parse_service_path(struct bm_query *query, const char *path, const char **file_name,
				struct bm_error *err)
{
	const char *separator = strchrnul(path, '/');
	char service[2 * BM_LABEL_SIZE];

	*file_name =
		bm_starts_with(separator, PROFILES_COMPONENT) ? separator + strlen(PROFILES_COMPONENT) : "";
	if (!**file_name || strchr(*file_name, '/'))
		return bm_fail(
			err, -ENOENT,
			"unknown path; expected /services/SERVICE/profiles/FILE_NAME, where FILE_NAME has no directory");
	if (query->values[BM_QUERY_SERVICE])
		return bm_fail(err, -EINVAL,
			       "the path selects the service, so the parameter \"service\" is not allowed");
	snprintf(service, sizeof(service), "%.*s", (int)(separator - path), path);
	return parse_filter(&query->filter, BM_QUERY_SERVICE, service, err);
}
