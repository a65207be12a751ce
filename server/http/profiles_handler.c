/* profiles_handler.c: serves the merged windows of one binary in any format, by build ID or by service and
 * file name. */
#include "aggregator/store/merge.h"
#include "aggregator/store/snapshot.h"
#include "common/atomic_file.h"
#include "common/escape.h"
#include "exporter/export.h"
#include "server/http/request.h"
#include "server/http/service_builds.h"
#include "server/http/tar_writer.h"
#include "server/http/target_file.h"

#include <ctype.h>

/* The heatmap page restricts this further with its own policy, which allows its script and style by hash. */
#define HEATMAP_SECURITY_POLICY                                                                              \
	"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-ancestors 'none'"

static constexpr int NAME_LENGTH_MAX = 48; /* Keeps file names within the tar limit. */
static constexpr int KEY_LENGTH_MAX = 12;
static constexpr int STEM_SIZE = NAME_LENGTH_MAX + KEY_LENGTH_MAX + 2;
static constexpr int ALL_FILES = BM_FORMAT_FILES_MAX;

/* Serializes warnings from the worker threads of a request. */
static pthread_mutex_t warnings_lock = PTHREAD_MUTEX_INITIALIZER;

static void append_warning(void *warnings, const char *message)
{
	pthread_mutex_lock(&warnings_lock);
	bm_error_add_line(warnings, "%s", message);
	pthread_mutex_unlock(&warnings_lock);
}

static int parse_key(const char *text, struct bm_window_filter *filter, struct bm_error *err)
{
	for (size_t i = 0; i < BM_WINDOW_KEY_SIZE - 1 && text[i]; i++)
		filter->key[i] = (char)tolower((unsigned char)text[i]);
	if ((*filter->key == 'x' && bm_window_is_key(filter->key)) ||
	    bm_window_filter_set_build_id(filter, text))
		return 0;
	return bm_fail(err, -EINVAL, "\"%.100s\" is not a build ID in hexadecimal; /binaries lists them",
		       text);
}

static int parse_options(const struct bm_query *query, struct bm_export_options *export, struct bm_error *err)
{
	const char *gcc = query->values[BM_QUERY_GCC], *plain = query->values[BM_QUERY_PLAIN] ?: "1";
	const char *name = query->values[BM_QUERY_FORMAT] ?: bm_formats->name;

	export->format = bm_format_find(name);
	if (!export->format) {
		bm_error_set(err, "unknown format \"%.100s\"; the formats are:", name);
		for (const struct bm_format *format = bm_formats; format->name; format++)
			bm_error_add_line(err, "%s", format->name);
		return -EINVAL;
	}
	if ((gcc && !export->format->accepts_gcc) ||
	    (query->is_given[BM_QUERY_PLAIN] && !export->format->accepts_plain))
		return bm_fail(err, -EINVAL, "%s is incompatible with format=%s",
			       gcc && !export->format->accepts_gcc ? "gcc" : "plain", export->format->name);
	if (gcc && !(export->gcc_version = bm_parse_gcc_version(gcc)))
		return bm_fail(
			err, -EINVAL,
			"gcc takes a GCC version that supports AutoFDO, such as 12 or 14.2, not \"%.100s\"",
			gcc);

	bool is_enabled = !strcmp(plain, "1") || !strcmp(plain, "true");

	if (!is_enabled && strcmp(plain, "0") != 0 && strcmp(plain, "false") != 0)
		return bm_fail(err, -EINVAL, "plain takes 1, true, 0 or false, not \"%.100s\"", plain);
	export->is_plain = is_enabled && query->is_given[BM_QUERY_PLAIN];
	return 0;
}

/* The file parameter is one of the format's suffixes, without the leading dot. */
static int parse_file_index(const struct bm_query *query, const struct bm_format *format, size_t *file_index,
			    struct bm_error *err)
{
	const char *requested = query->values[BM_QUERY_FILE];

	*file_index = format->suffixes[1] ? ALL_FILES : 0;
	if (!requested)
		return 0;
	if (!format->suffixes[1])
		return bm_fail(err, -EINVAL, "file is incompatible with format=%s, which has only one",
			       format->name);
	for (*file_index = 0; *file_index < BM_FORMAT_FILES_MAX; ++*file_index)
		if (!strcmp(requested, format->suffixes[*file_index] + 1))
			return 0;
	return bm_fail(err, -EINVAL, "file takes %s or %s, not \"%.100s\"", format->suffixes[0] + 1,
		       format->suffixes[1] + 1, requested);
}

static int check_key_windows(struct bm_http_request *request, const bm_windows *windows)
{
	const struct bm_window_filter *filter = &request->query.filter;
	bool is_filtered = filter->since || filter->until || *filter->labels.host || *filter->labels.service;
	int rc = 0;

	if (!windows->count)
		return bm_http_reject(request, BM_HTTP_NOT_FOUND,
				      "no window of %s %s; /binaries lists the available binaries",
				      filter->key,
				      is_filtered ? "matches the time and label filters" : "is in the store");
	for (size_t i = 0; !rc && i < windows->count; i++)
		if ((rc = bm_window_filter_check_unique(filter, windows->items->key, windows->items[i].key,
							&request->err)))
			request->error_status = BM_HTTP_BAD_REQUEST;
	return rc;
}

/* Also sets the key of the request's filter to that of the first build. */
static int select_service_windows(struct bm_http_request *request, const char *file_name, bm_windows *windows)
{
	struct bm_window_filter *filter = &request->query.filter;

	if (!windows->count)
		return bm_http_reject(
			request, BM_HTTP_NOT_FOUND,
			"no window of the service %s %s; /binaries lists the services and their times",
			filter->labels.service,
			filter->since || filter->until || *filter->labels.host
				? "matches the time and host filters"
				: "is in the store");

	int rc = bm_service_select_windows(request->options->store_directory, file_name, windows,
					   &request->err);

	if (rc)
		request->error_status = BM_HTTP_NOT_FOUND;
	else
		memcpy(filter->key, windows->items->key, sizeof(filter->key));
	return rc;
}

static int merge_windows(struct bm_http_request *request, const char *file_name,
			 const struct bm_export_options *export, struct bm_profile **profile)
{
	const char *directory = request->options->store_directory;
	const struct bm_read_options options = { .threads = export->threads, .logger = export->logger };
	struct bm_store_snapshot snapshot;
	bm_windows *windows = &snapshot.windows;
	int rc = bm_store_snapshot_open(&snapshot, directory, &request->query.filter, false, &request->err);

	if (!rc)
		rc = file_name ? select_service_windows(request, file_name, windows)
			       : check_key_windows(request, windows);
	rc = rc
		     ?: bm_store_merge(directory, windows->items, windows->count, &options, profile,
				       &request->err);
	bm_store_snapshot_close(&snapshot);
	return rc;
}

/* Selects the build that the response describes: the target, or else the only build in profile. */
static int select_build(struct bm_http_request *request, const struct bm_profile *profile,
			const char *file_name, struct bm_target_file *target,
			struct bm_export_options *export)
{
	int rc = 0;

	if (request->query.values[BM_QUERY_TARGET] && profile->binaries.count > 1) {
		rc = bm_target_file_open(target, &request->query.target, &profile->binaries.items[1], export,
					 &request->err);
		export->is_target = true;
		export->binary_path = target->path;
	} else if (file_name) {
		rc = bm_service_check_single_build(profile, &request->err);
	}
	if (rc == -ENOENT || rc == -ENOTUNIQ)
		request->error_status = BM_HTTP_UNPROCESSABLE;
	return rc;
}

static void set_export_error(struct bm_http_request *request, int rc, const char *format, const char *stem)
{
	const char *target = request->query.values[BM_QUERY_TARGET];
	struct bm_error *err = &request->err;

	request->error_status = rc == -ENOMEM || rc == -EMFILE ? 0 : BM_HTTP_UNPROCESSABLE;
	if (target)
		bm_error_set(err, "target=%.100s: %s", target, err->message);
	if (target || rc != -ENOENT)
		return;
	bm_error_set(err,
		     "format=%s needs the binary, which this server cannot read:" BM_ERROR_LINE_BREAK "%s",
		     format, err->message);
	bm_error_add_line(err,
			  "Fetch the native profile, /profiles/%s, and convert that where the binary is:",
			  request->query.filter.key);
	bm_error_add_line(err, "branchmill convert %s%s -b BINARY -f %s -o OUT", stem, *bm_formats->suffixes,
			  format);
}

static int write_files(struct bm_http_request *request, const struct bm_profile *profile,
		       const struct bm_export_options *export, size_t file_index, const char *stem)
{
	const char *const *suffixes = export->format->suffixes;
	FILE *out[BM_FORMAT_FILES_MAX] = {};
	int rc = 0;

	for (size_t i = 0; !rc && i < BM_FORMAT_FILES_MAX && suffixes[i]; i++)
		if (!(out[i] = i == file_index ? request->body : bm_spool_open()))
			rc = bm_fail_errno(&request->err, "cannot buffer the response");
	if (!rc && (rc = bm_export_single_binary(profile, export, out, &request->err)))
		set_export_error(request, rc, export->format->name, stem);
	for (size_t i = 0; i < BM_FORMAT_FILES_MAX; i++) {
		if (!rc && file_index == ALL_FILES &&
		    !bm_tar_add_file(request->body, stem, suffixes[i], out[i]))
			rc = bm_fail_errno(&request->err, "cannot buffer the response");
		if (out[i] && i != file_index)
			fclose(out[i]);
	}
	if (file_index == ALL_FILES)
		bm_tar_write_trailer(request->body);
	return rc;
}

static int write_response(struct bm_http_request *request, const struct bm_profile *profile,
			  const char *file_name, const struct bm_export_options *export, size_t file_index)
{
	const char *suffix = file_index == ALL_FILES ? ".tar" : export->format->suffixes[file_index];
	const char *name = profile->binaries.count > 1 ? basename(profile->binaries.items[1].path) : "";
	bool is_html = !strcmp(suffix, ".html");
	char stem[STEM_SIZE], target_id[BM_IDENTITY_TEXT_SIZE];

	/* The stem must need no quoting in an HTTP header, a shell command or a path. */
	snprintf(stem, STEM_SIZE, "%.*s-%.*s", NAME_LENGTH_MAX, file_name ?: name, KEY_LENGTH_MAX,
		 export->is_target ? bm_identity_format(&request->query.target, target_id)
				   : request->query.filter.key);
	bm_sanitize_file_name(stem, false);
	request->content_type = is_html ? BM_HTTP_HTML : "application/octet-stream";
	request->security_policy = is_html ? HEATMAP_SECURITY_POLICY : nullptr;
	snprintf(request->disposition, sizeof(request->disposition), "%s; filename=\"%s%s\"",
		 is_html ? "inline" : "attachment", stem, suffix);
	return write_files(request, profile, export, file_index, stem);
}

/* Serves the binary called file_name or, if that is NULL, the binary with the key of the request's filter. */
static int serve_profile(struct bm_http_request *request, const char *file_name)
{
	const struct bm_logger logger = { append_warning, &request->warnings };
	struct bm_export_options export = { .roots = request->options->roots,
					    .threads = request->options->thread_count,
					    .logger = &logger };
	struct bm_target_file target = {};
	struct bm_profile *profile = nullptr;
	size_t file_index;
	int rc = parse_options(&request->query, &export, &request->err)
			 ?: parse_file_index(&request->query, export.format, &file_index, &request->err);

	request->error_status = rc ? BM_HTTP_BAD_REQUEST : 0;
	rc = rc ?: merge_windows(request, file_name, &export, &profile);
	rc = rc ?: select_build(request, profile, file_name, &target, &export);
	rc = rc ?: write_response(request, profile, file_name, &export, file_index);
	bm_target_file_close(&target);
	bm_profile_free(profile);
	return rc;
}

int bm_http_serve_profile(struct bm_http_request *request)
{
	int rc = parse_key(request->path_suffix, &request->query.filter, &request->err);

	request->error_status = rc ? BM_HTTP_BAD_REQUEST : 0;
	return rc ?: serve_profile(request, nullptr);
}

int bm_http_serve_service_profile(struct bm_http_request *request)
{
	const char *file_name;
	int rc =
		bm_query_parse_service_path(&request->query, request->path_suffix, &file_name, &request->err);

	if (rc)
		request->error_status = rc == -ENOENT ? BM_HTTP_NOT_FOUND : BM_HTTP_BAD_REQUEST;
	return rc ?: serve_profile(request, file_name);
}
