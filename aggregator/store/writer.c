#include "aggregator/store/writer.h"

#include "aggregator/store/snapshot.h"
#include "common/atomic_file.h"
#include "common/profile/binary_filter.h"
#include "common/profile/bmprof_writer.h"
#include "common/time_parser.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define LOCK_FILE "lock"
#define TEMPORARY_FILE "incoming" /* the temporary name of the file that is being written */

static int fail_write(const struct bm_store *store, const char *name, struct bm_error *err)
{
	return bm_fail_errno(err, "%s/%s: cannot write", store->options.directory, name);
}

/* Durably creates the subdirectory name, unless it exists. Returns false, with errno set, on failure. */
static bool make_subdirectory(const struct bm_store *store, const char *name)
{
	return mkdirat(store->fd, name, BM_STORE_DIRECTORY_MODE) ? errno == EEXIST : !fsync(store->fd);
}

/* Writes and syncs profile or, if it is NULL, the manifest to TEMPORARY_FILE. name is the final name, for
 * messages. */
static int write_temporary_file(const struct bm_store *store, const struct bm_profile *profile,
				const char *name, struct bm_error *err)
{
	/* A file left by a crash may be hard-linked into the backlog, so it must not be overwritten. */
	unlinkat(store->fd, TEMPORARY_FILE, 0);

	int fd = openat(store->fd, TEMPORARY_FILE, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
			BM_STORE_FILE_MODE);
	FILE *out = fd < 0 ? nullptr : fdopen(fd, "w");
	int rc = out ? 0 : fail_write(store, name, err);

	if (!rc)
		rc = profile ? bm_bmprof_write(profile, store->options.threads, out, err)
			     : bm_manifest_write(&store->manifest, out, err);
	if (!rc && (!bm_flush_stream(out) || fdatasync(fd)))
		rc = fail_write(store, name, err);
	if (out)
		fclose(out);
	else if (fd >= 0)
		close(fd);
	if (rc)
		unlinkat(store->fd, TEMPORARY_FILE, 0);
	return rc;
}

static int write_manifest(const struct bm_store *store, struct bm_error *err)
{
	int rc = write_temporary_file(store, nullptr, BM_MANIFEST_FILE, err);

	if (!rc && (renameat(store->fd, TEMPORARY_FILE, store->fd, BM_MANIFEST_FILE) || fsync(store->fd)))
		return fail_write(store, BM_MANIFEST_FILE, err);
	return rc;
}

int bm_store_update_ages(struct bm_store *store, struct bm_error *err)
{
	struct bm_commit_ages *ages = &store->manifest.ages;
	struct bm_uptime now = bm_uptime_read();
	bool is_new_boot = now.boot_id != ages->updated_at.boot_id;
	struct bm_error ignored;

	if (!bm_commit_ages_update(ages, now, store->manifest.serial))
		return bm_fail_memory(err);
	/* A failed write only delays expiry. It must not stop the retention pass that frees a full disk. */
	if ((is_new_boot || ages->elapsed - store->ages_saved_at >= BM_HOUR) &&
	    !write_manifest(store, &ignored))
		store->ages_saved_at = ages->elapsed;
	return 0;
}

/* Links TEMPORARY_FILE into the backlog. An existing link is the same window, from before a crash. */
static bool add_to_backlog(const struct bm_store *store, const struct bm_window *window)
{
	char flat_name[BM_WINDOW_PATH_SIZE], name[sizeof(BM_STORE_BACKLOG) + sizeof(flat_name)];

	snprintf(name, sizeof(name), BM_STORE_BACKLOG "/%s", bm_window_format_flat_name(window, flat_name));
	return make_subdirectory(store, BM_STORE_BACKLOG) &&
	       (!linkat(store->fd, TEMPORARY_FILE, store->fd, name, 0) || errno == EEXIST) &&
	       bm_sync_directory(store->fd, BM_STORE_BACKLOG);
}

int bm_store_write_window(struct bm_store *store, const struct bm_window *window,
			  const struct bm_profile *profile, bool should_upload, struct bm_error *err)
{
	char path[BM_WINDOW_PATH_SIZE];
	int rc = write_temporary_file(store, profile, bm_window_format_path(window, path), err);

	if (!rc &&
	    ((should_upload && store->options.has_backlog && !add_to_backlog(store, window)) ||
	     !make_subdirectory(store, window->key) || renameat(store->fd, TEMPORARY_FILE, store->fd, path) ||
	     !bm_sync_directory(store->fd, window->key)))
		rc = fail_write(store, path, err);
	return rc;
}

int bm_store_recover(struct bm_store *store, struct bm_error *err)
{
	const char *directory = store->options.directory;
	char path[BM_WINDOW_PATH_SIZE];
	bm_windows windows = {};

	if (!store->needs_recovery)
		return 0;
	bm_manifest_free(&store->manifest);

	int rc = bm_manifest_read(directory, &store->manifest, err);

	if (rc == -ENOENT)
		rc = getrandom(&store->manifest.id, sizeof(store->manifest.id), 0) < 0
			     ? bm_fail_errno(err, "cannot generate a store ID: getrandom failed")
			     : write_manifest(store, err);
	/* The manifest that was read may not be durable yet. */
	if (!rc && fsync(store->fd))
		rc = fail_write(store, BM_MANIFEST_FILE, err);
	rc = rc ?: bm_store_scan(directory, &windows, err);
	bm_vec_each(window, &windows) {
		if (rc || window->store_id != store->manifest.id ||
		    window->last_serial <= store->manifest.serial)
			continue;
		if (unlinkat(store->fd, bm_window_format_path(window, path), 0) ||
		    !bm_sync_directory(store->fd, window->key))
			rc = bm_fail_errno(err, "%s/%s: cannot delete", directory, path);
		else
			bm_warn(store->options.info_logger,
				"%s/%s: deleted, since the last commit in " BM_MANIFEST_FILE " is %" PRIu64,
				directory, path, store->manifest.serial);
	}
	bm_vec_free(&windows);
	store->needs_recovery = rc;
	return rc;
}

int bm_store_open(struct bm_store *store, const struct bm_store_options *options, struct bm_error *err)
{
	*store = (struct bm_store){ .options = *options, .fd = -1, .lock_fd = -1, .needs_recovery = true };
	if (bm_make_directory(options->directory, BM_STORE_DIRECTORY_MODE))
		store->fd = open(options->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (store->fd >= 0)
		store->lock_fd =
			openat(store->fd, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, BM_STORE_FILE_MODE);

	int rc;

	if (store->lock_fd < 0)
		rc = bm_fail_errno(err, "%s: cannot open the store directory", options->directory);
	else if (flock(store->lock_fd, LOCK_EX | LOCK_NB))
		rc = bm_fail(err, -EBUSY, "%s: another server is using this store", options->directory);
	else
		rc = bm_store_recover(store, err);
	if (rc)
		bm_store_close(store);
	return rc;
}

void bm_store_close(struct bm_store *store)
{
	if (store->lock_fd >= 0)
		close(store->lock_fd);
	if (store->fd >= 0)
		close(store->fd);
	store->fd = store->lock_fd = -1;
	bm_manifest_free(&store->manifest);
}

struct bm_ring_cursor *bm_store_find_cursor(const struct bm_store *store, const char *ring_name)
{
	bm_vec_each(cursor, &store->manifest.rings)
		if (!strcmp(cursor->name, ring_name))
			return cursor;
	return nullptr;
}

void bm_store_remove_cursor(struct bm_store *store, const char *ring_name)
{
	struct bm_ring_cursor *cursor = bm_store_find_cursor(store, ring_name);

	if (cursor) {
		bm_vec_free(&cursor->checkpoint);
		*cursor = store->manifest.rings.items[--store->manifest.rings.count];
	}
}

static void move_statistic(struct bm_stats *from, struct bm_stats *to, enum bm_stat statistic, uint64_t count)
{
	count = MIN(count, from->values[statistic]);
	to->values[statistic] += count;
	from->values[statistic] -= count;
}

/* Writes the window of group, the binaries with one key. Its sample and branch counts are subtracted from
 * remainder, so that all windows sum to the statistics of profile. */
static int write_binary_window(struct bm_store *store, const struct bm_profile *profile,
			       const struct bm_binary_partition *partition, const bm_binary_stats_vec *group,
			       struct bm_window *window, struct bm_stats *remainder, struct bm_error *err)
{
	struct bm_row_spans tables[BM_TABLE_COUNT];
	struct bm_profile *filtered = nullptr;
	struct bm_stats moved = {};

	if (group->count > 1)
		bm_profile_get_all_rows(profile, tables);
	else
		bm_partition_get_rows(partition, group->items->number, tables);
	bm_vec_each(stats, group) {
		move_statistic(remainder, &moved, BM_STAT_SAMPLES, stats->ip_samples);
		move_statistic(remainder, &moved, BM_STAT_BRANCH_ENTRIES, stats->taken_branches);
	}

	int rc = bm_filter_binaries(profile, tables, group, &filtered, err);

	if (!rc) {
		filtered->stats = moved;
		bm_window_format_binary_key(group->items->binary, window->key);
		rc = bm_store_write_window(store, window, filtered, false, err);
	}
	bm_profile_free(filtered);
	return rc;
}

static int compare_by_key(const void *left, const void *right)
{
	char a[BM_WINDOW_KEY_SIZE], b[BM_WINDOW_KEY_SIZE];

	bm_window_format_binary_key(((const struct bm_binary_stats *)left)->binary, a);
	bm_window_format_binary_key(((const struct bm_binary_stats *)right)->binary, b);
	return strcmp(a, b);
}

static int write_windows(struct bm_store *store, const struct bm_profile *profile, struct bm_window *window,
			 struct bm_error *err)
{
	struct bm_profile *remainder = bm_profile_new();
	struct bm_binary_partition partition = {};
	bm_binary_stats_vec binary_stats = {};

	if (!remainder)
		return bm_fail_memory(err);
	remainder->stats = profile->stats;
	remainder->sources = profile->sources;
	memcpy(remainder->event, profile->event, sizeof(remainder->event));

	int rc = bm_binary_stats_collect(profile, &binary_stats, err)
			 ?: bm_partition_init(&partition, profile, err);

	bm_vec_sort(&binary_stats, compare_by_key);
	for (size_t first = 0, end = 1; !rc && first < binary_stats.count; first = end++) {
		while (end < binary_stats.count &&
		       !compare_by_key(&binary_stats.items[first], &binary_stats.items[end]))
			end++;
		rc = write_binary_window(store, profile, &partition,
					 &(bm_binary_stats_vec){ binary_stats.items + first, end - first, 0 },
					 window, &remainder->stats, err);
	}
	snprintf(window->key, sizeof(window->key), BM_WINDOW_REST);
	if (!rc && memcmp(&remainder->stats, &(struct bm_stats){}, sizeof(remainder->stats)) != 0)
		rc = bm_store_write_window(store, window, remainder, false, err);
	bm_vec_free(&binary_stats);
	bm_partition_free(&partition);
	bm_profile_free(remainder);
	return rc;
}

int bm_store_commit(struct bm_store *store, const struct bm_profile *profile,
		    const struct bm_window *window_template, struct bm_ring_cursor *cursor,
		    struct bm_error *err)
{
	struct bm_window window = {
		.start = window_template->start,
		.end = window_template->end,
		.first_serial = ++store->manifest.serial,
		.last_serial = store->manifest.serial,
		.is_partial = true,
		.store_id = store->manifest.id,
		.event_hash = (uint32_t)XXH3_64bits(profile->event, strlen(profile->event)),
		.labels = window_template->labels,
	};

	bm_store_remove_cursor(store, cursor->name);

	int rc = bm_vec_push(&store->manifest.rings, *cursor) ? 0 : bm_fail_memory(err);

	if (rc)
		bm_vec_free(&cursor->checkpoint);
	cursor->checkpoint = (bm_bytes){};
	if (!rc && !bm_commit_ages_update(&store->manifest.ages, bm_uptime_read(), store->manifest.serial))
		rc = bm_fail_memory(err);
	rc = rc ?: write_windows(store, profile, &window, err) ?: write_manifest(store, err);
	store->needs_recovery = rc;
	return rc;
}
