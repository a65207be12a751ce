#include "aggregator/store/window_name.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#define TIME_FORMAT "%Y%m%dT%H%M%SZ"
constexpr uint64_t TIME_MAX = 253402300799; /* the end of the year 9999 */
constexpr size_t LISTED_VALUES_MAX = 8;
constexpr size_t PREFIX_DIGITS_MIN = 8;

void bm_window_format_id_key(const struct bm_build_id *id, char key[BM_WINDOW_KEY_SIZE])
{
	static const uint8_t common_sizes[] = { 16, 8 };
	struct bm_build_id shortest = *id;

	for (size_t i = 0; i < BM_COUNT(common_sizes); i++) {
		struct bm_build_id truncated = bm_build_id_make(id->bytes, MIN(id->size, common_sizes[i]));

		shortest = bm_build_id_equals(&truncated, id) ? truncated : shortest;
	}
	bm_build_id_format(&shortest, key);
}

bool bm_window_parse_key(const char *text, char key[BM_WINDOW_KEY_SIZE])
{
	struct bm_build_id id;

	if (!bm_build_id_parse(text, strlen(text), &id))
		return false;
	bm_window_format_id_key(&id, key);
	return true;
}

void bm_window_format_binary_key(const struct bm_binary *binary, char key[BM_WINDOW_KEY_SIZE])
{
	if (binary->build_id.size)
		bm_window_format_id_key(&binary->build_id, key);
	else
		sprintf(key, "x%016" PRIx64, (uint64_t)XXH3_64bits(binary->path, strlen(binary->path)));
}

bool bm_window_is_key(const char *text)
{
	const char *digits = text + (*text == 'x');
	size_t length = strspn(digits, "0123456789abcdef");

	return !strcmp(text, BM_WINDOW_REST) ||
	       (length && !(length % 2) && !digits[length] && strlen(text) < BM_WINDOW_KEY_SIZE);
}

const char *bm_window_format_time(uint64_t time, char text[BM_WINDOW_TIME_SIZE])
{
	struct tm calendar_time;

	strftime(text, BM_WINDOW_TIME_SIZE, TIME_FORMAT,
		 gmtime_r(&(time_t){ (time_t)MIN(time, TIME_MAX) }, &calendar_time));
	return text;
}

const char *bm_window_format_path(const struct bm_window *window, char path[BM_WINDOW_PATH_SIZE])
{
	char end[BM_WINDOW_TIME_SIZE], start[BM_WINDOW_TIME_SIZE];

	snprintf(path, BM_WINDOW_PATH_SIZE,
		 "%s/%s~%s~%" PRIu64 "-%" PRIu64 "%s~%016" PRIx64 "%08" PRIx32 "~%s~%s" BM_WINDOW_SUFFIX,
		 window->key, bm_window_format_time(window->end, end),
		 bm_window_format_time(window->start, start), window->first_serial, window->last_serial,
		 window->is_partial ? "p" : "", window->store_id, window->event_hash, window->labels.host,
		 window->labels.service);
	return path;
}

static uint64_t parse_time(const char *text)
{
	struct tm calendar_time = {};

	return strptime(text, TIME_FORMAT, &calendar_time) ? (uint64_t)timegm(&calendar_time) : 0;
}

/* Parsing is lenient; formatting the result and comparing it with path rejects any malformed field. */
bool bm_window_parse_path(const char *path, struct bm_window *window)
{
	char copy[BM_WINDOW_PATH_SIZE], *remaining = copy, *fields[7], *number_end;
	size_t length = strlen(path) - strlen(BM_WINDOW_SUFFIX);

	if (length >= sizeof(copy))
		return false;
	*(char *)mempcpy(copy, path, length) = 0;
	for (size_t i = 0; i < BM_COUNT(fields); i++)
		if (!(fields[i] = strsep(&remaining, i ? "~" : "/")))
			return false;
	if (!bm_window_is_key(fields[0]) || strlen(fields[4]) != 24 || !bm_label_is_valid(fields[5]) ||
	    !bm_label_is_valid(fields[6]))
		return false;
	*window = (struct bm_window){ .end = parse_time(fields[1]), .start = parse_time(fields[2]) };
	window->first_serial = strtoull(fields[3], &number_end, 10);
	window->last_serial = strtoull(number_end + !!*number_end, &number_end, 10);
	window->is_partial = *number_end;
	window->event_hash = (uint32_t)strtoul(fields[4] + 16, nullptr, 16);
	fields[4][16] = 0;
	window->store_id = strtoull(fields[4], nullptr, 16);
	memcpy(window->key, fields[0], strlen(fields[0]));
	memcpy(window->labels.host, fields[5], strlen(fields[5]));
	memcpy(window->labels.service, fields[6], strlen(fields[6]));
	return window->first_serial <= window->last_serial && window->start < window->end &&
	       !strcmp(path, bm_window_format_path(window, copy));
}

const char *bm_window_format_flat_name(const struct bm_window *window, char name[BM_WINDOW_PATH_SIZE])
{
	bm_window_format_path(window, name);
	name[strlen(window->key)] = '~';
	return name;
}

bool bm_window_parse_flat_name(const char *name, struct bm_window *window)
{
	char path[BM_WINDOW_PATH_SIZE];

	if (!strchr(name, '~') || snprintf(path, sizeof(path), "%s", name) >= (int)sizeof(path))
		return false;
	*strchr(path, '~') = '/';
	return bm_window_parse_path(path, window);
}

static int compare_by_series(const struct bm_window *a, const struct bm_window *b)
{
	int order = strcmp(a->key, b->key) ?: bm_compare_u64(a->store_id, b->store_id);

	order = order ?: bm_compare_u64(a->event_hash, b->event_hash);
	return order ?: bm_labels_compare(&a->labels, &b->labels);
}

bool bm_window_is_same_series(const struct bm_window *a, const struct bm_window *b)
{
	return !compare_by_series(a, b);
}

/* A window sorts before those that it replaces. */
static int compare_by_commit(const void *left, const void *right)
{
	const struct bm_window *a = left, *b = right;
	int order = compare_by_series(a, b) ?: bm_compare_u64(a->first_serial, b->first_serial);

	order = order ?: bm_compare_u64(b->last_serial, a->last_serial);
	order = order ?: a->is_partial - b->is_partial;
	return order ?: bm_compare_u64(a->source_index, b->source_index);
}

void bm_windows_mark_replaced(bm_windows *windows)
{
	const struct bm_window *current = nullptr;

	bm_vec_sort(windows, compare_by_commit);
	bm_vec_each(window, windows) {
		window->is_replaced = current && bm_window_is_same_series(current, window) &&
				      window->last_serial <= current->last_serial;
		current = window->is_replaced ? current : window;
	}
}

static bool matches_criterion(const char *criterion, const char *text)
{
	return !*criterion || !strcmp(criterion, text);
}

bool bm_window_filter_set_build_id(struct bm_window_filter *filter, const char *text)
{
	filter->is_key_prefix = strlen(text) >= PREFIX_DIGITS_MIN && strlen(text) < BM_WINDOW_KEY_SIZE - 1;
	return bm_window_parse_key(text, filter->key);
}

bool bm_window_filter_matches_key(const struct bm_window_filter *filter, const char *key)
{
	return filter->is_key_prefix ? !strncmp(key, filter->key, strlen(filter->key))
				     : matches_criterion(filter->key, key);
}

int bm_window_filter_check_unique(const struct bm_window_filter *filter, const char *a, const char *b,
				  struct bm_error *err)
{
	if (!filter->is_key_prefix || !strcmp(a, b))
		return 0;
	return bm_fail(err, -EINVAL, "the build ID prefix %s is ambiguous: it matches %s and %s", filter->key,
		       a, b);
}

bool bm_window_filter_is_empty(const struct bm_window_filter *filter)
{
	return !*filter->key && !filter->since && !filter->until && !*filter->labels.host &&
	       !*filter->labels.service;
}

bool bm_window_matches_filter(const struct bm_window *window, const struct bm_window_filter *filter)
{
	return window->end > filter->since && (!filter->until || window->start < filter->until) &&
	       bm_window_filter_matches_key(filter, window->key) &&
	       matches_criterion(filter->labels.host, window->labels.host) &&
	       matches_criterion(filter->labels.service, window->labels.service);
}

void bm_windows_select(bm_windows *windows, const struct bm_window_filter *filter)
{
	size_t kept_count = 0;

	bm_windows_mark_replaced(windows);
	bm_vec_each(window, windows)
		if (!window->is_replaced && bm_window_matches_filter(window, filter))
			windows->items[kept_count++] = *window;
	windows->count = kept_count;
}

/* Appends a line to err with title and the LISTED_VALUES_MAX smallest values of the string member at offset,
 * among the windows that match filter. */
static void list_values(const bm_windows *windows, const struct bm_window_filter *filter, const char *title,
			size_t offset, struct bm_error *err)
{
	const char *previous = "";

	bm_error_add_line(err, "%s:", title);
	for (size_t listed_count = 0; listed_count <= LISTED_VALUES_MAX; listed_count++) {
		const char *next = nullptr;

		bm_vec_each(window, windows) {
			const char *value = (const char *)window + offset;

			if (bm_window_matches_filter(window, filter) && strcmp(value, previous) > 0 &&
			    (!next || strcmp(value, next) < 0) &&
			    (value != window->key || isxdigit((unsigned char)*value)))
				next = value;
		}
		if (!next)
			break;
		bm_error_set(err, "%s %s", err->message, listed_count < LISTED_VALUES_MAX ? next : "...");
		previous = next;
	}
	if (!*previous)
		bm_error_set(err, "%s none", err->message);
}

int bm_windows_fail_no_match(const char *source, const bm_windows *all_windows,
			     const struct bm_window_filter *filter, struct bm_error *err)
{
	char from[BM_WINDOW_TIME_SIZE], to[BM_WINDOW_TIME_SIZE];
	struct bm_window_filter scope = {};
	uint64_t start = UINT64_MAX, end = 0;
	size_t count = 0;

	if (!all_windows->count)
		return bm_fail(err, -ENODATA, "%s: the store has no windows", source);
	/* If the key exists, the other criteria excluded its windows, so describe only those. */
	bm_vec_each(window, all_windows)
		if (*filter->key && bm_window_filter_matches_key(filter, window->key))
			memcpy(scope.key, window->key, sizeof(scope.key));
	bm_vec_each(window, all_windows) {
		if (bm_window_matches_filter(window, &scope)) {
			start = MIN(start, window->start);
			end = MAX(end, window->end);
			count++;
		}
	}
	bm_error_set(err, "%s: no window matches; %sthe store has %zu from %s to %s", source,
		     *scope.key ? "for this binary " : "", count, bm_window_format_time(start, from),
		     bm_window_format_time(end, to));
	list_values(all_windows, &scope, "hosts", offsetof(struct bm_window, labels.host), err);
	list_values(all_windows, &scope, "services", offsetof(struct bm_window, labels.service), err);
	list_values(all_windows, &scope, "build IDs", offsetof(struct bm_window, key), err);
	return -ENODATA;
}
