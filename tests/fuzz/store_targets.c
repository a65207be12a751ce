/* store_targets.c: targets for a store's manifest, its window names, and the queries that select windows. */
#include "aggregator/archive/entry_path.h"
#include "aggregator/store/manifest.h"
#include "common/time_parser.h"
#include "common/util.h"
#include "server/http/query.h"
#include "tests/fuzz/targets.h"

#include <unistd.h>
#include <xxhash.h>

/* Writes data, a manifest, with a recomputed checksum. */
static void write_manifest(FILE *file, const uint8_t *data, size_t size)
{
	constexpr long CHECKSUM_OFFSET = 16;
	constexpr size_t MESSAGE_OFFSET = 24;

	fwrite(data, 1, size, file);
	if (size >= MESSAGE_OFFSET && !fseek(file, CHECKSUM_OFFSET, SEEK_SET))
		fwrite(&(uint64_t){ XXH3_64bits(data + MESSAGE_OFFSET, size - MESSAGE_OFFSET) },
		       sizeof(uint64_t), 1, file);
}

/* A manifest that is accepted must survive a round trip. */
bool fuzz_manifest(const uint8_t *data, size_t size)
{
	char directory[] = TEMPORARY_DIRECTORY_TEMPLATE, path[TEMPORARY_PATH_SIZE];
	struct bm_manifest manifest, copy;
	struct bm_error err;

	FUZZ_CHECK(mkdtemp(directory));

	FILE *file = create_file(directory, BM_MANIFEST_FILE, path);

	write_manifest(file, data, size);
	fclose(file);

	int rc = bm_manifest_read(directory, &manifest, &err);

	FUZZ_CHECK(rc != -ENOMEM);
	file = create_file(directory, BM_MANIFEST_FILE, path);
	FUZZ_CHECK(!bm_manifest_write(&manifest, file, &err) && !fclose(file));
	FUZZ_CHECK(!bm_manifest_read(directory, &copy, &err));
	FUZZ_CHECK(copy.id == manifest.id && copy.serial == manifest.serial);
	FUZZ_CHECK(copy.rings.count == manifest.rings.count);
	bm_manifest_free(&manifest);
	bm_manifest_free(&copy);
	unlink(path);
	rmdir(directory);
	return !rc;
}

/* Parses each line as a window path, a time and a build ID. An accepted path must lie inside its store. */
bool fuzz_window_names(const uint8_t *data, size_t size)
{
	char *text = copy_as_string(data, size), *remaining = text, key[BM_WINDOW_KEY_SIZE];
	struct bm_window_filter filter = {};
	bm_windows windows = {};
	struct bm_error err;

	for (const char *line; (line = strsep(&remaining, "\n"));) {
		struct bm_window window;

		bm_time_parse(line, UINT32_MAX, &filter.since);
		FUZZ_CHECK(!bm_window_parse_key(line, key) || bm_window_is_key(key));
		if (!bm_window_parse_path(line, &window))
			continue;
		FUZZ_CHECK(*line != '.' && *line != '/' && strchr(line, '/') == strrchr(line, '/'));
		FUZZ_CHECK(bm_vec_push(&windows, window));
	}

	bool is_accepted = windows.count;

	bm_windows_fail_no_match("", &windows, &filter, &err);
	bm_windows_select(&windows, &filter);
	bm_vec_free(&windows);
	free(text);
	return is_accepted;
}

static void check_query(const struct bm_query *query)
{
	const struct bm_window_filter *filter = &query->filter;

	for (size_t i = 0; i < BM_QUERY_PARAMETER_COUNT; i++) {
		FUZZ_CHECK(!query->is_given[i] || i < query->parameter_count);
		FUZZ_CHECK(!query->values[i] || (query->is_given[i] && *query->values[i]));
	}
	FUZZ_CHECK(!query->values[BM_QUERY_UNTIL] || filter->since < filter->until);
	FUZZ_CHECK(!strcmp(filter->labels.host, query->values[BM_QUERY_HOST] ?: ""));
	FUZZ_CHECK(!strcmp(filter->labels.service, query->values[BM_QUERY_SERVICE] ?: ""));
	FUZZ_CHECK(!*filter->labels.host || bm_label_is_valid(filter->labels.host));
	FUZZ_CHECK(!*filter->labels.service || bm_label_is_valid(filter->labels.service));
	if (!query->values[BM_QUERY_TARGET])
		return;

	char text[BM_IDENTITY_TEXT_SIZE];
	struct bm_identity parsed;

	FUZZ_CHECK(query->target.build_id.size || query->target.code_id);
	FUZZ_CHECK(bm_identity_parse(bm_identity_format(&query->target, text), &parsed));
	FUZZ_CHECK(parsed.code_id == query->target.code_id &&
		   !memcmp(&parsed.build_id, &query->target.build_id, sizeof(parsed.build_id)));
}

static int parse_service_path(struct bm_query *query, const char *path, struct bm_error *err)
{
	const char *file_name, *service = query->filter.labels.service;
	int rc = bm_query_parse_service_path(query, path, &file_name, err);

	FUZZ_CHECK(!rc || ((rc == -EINVAL || rc == -ENOENT) && *err->message));
	FUZZ_CHECK(rc || (bm_label_is_valid(service) && bm_starts_with(path, service) && *file_name &&
			  file_name == basename(path)));
	return rc;
}

/* The first byte is the number of parameters that the route accepts. NAME=VALUE&... follows, unescaped, as
 * libmicrohttpd delivers it. A newline starts the part of the path after /services/. */
bool fuzz_http_query(const uint8_t *data, size_t size)
{
	if (!size)
		return false;

	struct bm_query query = { .parameter_count = *data % (BM_QUERY_PARAMETER_COUNT + 1) };
	char *text = copy_as_string(data + 1, size - 1), *path = text, *remaining = strsep(&path, "\n");
	struct bm_error err = { "" };
	int rc = 0;

	for (char *value; !rc && (value = strsep(&remaining, "&"));) {
		const char *name = strsep(&value, "=");

		rc = bm_query_add(&query, name, value, &err);
	}
	FUZZ_CHECK(!rc || (rc == -EINVAL && *err.message));
	if (!rc)
		check_query(&query);
	if (!rc && path)
		rc = parse_service_path(&query, path, &err);
	free(text);
	return !rc;
}

/* data is the path of an archived file. */
bool fuzz_archive_path(const uint8_t *data, size_t size)
{
	char *text = copy_as_string(data, size), path[BM_ARCHIVE_PATH_SIZE];
	struct bm_archive_entry entry;
	bool is_accepted = bm_archive_parse_path(text, &entry);

	FUZZ_CHECK(!is_accepted || (!strcmp(bm_archive_format_path(&entry, path), text) && *entry.name &&
				    *entry.name != '.' && !strchr(entry.name, '/')));
	free(text);
	return is_accepted;
}
