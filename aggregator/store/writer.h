/* writer.h: the single writer of a store. It belongs to one thread. A function with an int result returns 0
 * or -errno.
 *
 * A commit writes its windows and then atomically replaces the manifest. Until then readers ignore those
 * windows, and the next writer deletes them. So after a crash the windows hold exactly the data up to the
 * ring cursors in the manifest. */
#pragma once
#include "aggregator/store/manifest.h"
#include "aggregator/store/window_name.h"

/* The subdirectory that has a hard link, with a flat name, to each finalized window until it is uploaded. */
#define BM_STORE_BACKLOG "backlog"

constexpr mode_t BM_STORE_FILE_MODE = 0640;
constexpr mode_t BM_STORE_DIRECTORY_MODE = 0750;

struct bm_store_options {
	const char *directory; /* created if missing */
	uint64_t period;       /* duration of a finalized window, in seconds */
	uint64_t max_age;      /* in seconds */
	uint64_t max_size;     /* in bytes, of the store's own windows */
	bool has_backlog;
	unsigned threads;
	const struct bm_logger *logger;
	const struct bm_logger *info_logger; /* for routine deletions; may be NULL */
};

struct bm_store_stats {
	uint64_t window_count, total_bytes;    /* as of the last compaction */
	uint64_t expired_count, corrupt_count; /* windows, since the store was opened */
};

struct bm_store {
	struct bm_store_options options;
	int fd, lock_fd;
	struct bm_manifest manifest;
	uint64_t ages_saved_at; /* manifest.ages.elapsed at the last save by bm_store_update_ages() */
	bool needs_recovery;	/* A commit has failed, and bm_store_recover() has not succeeded since. */
	struct bm_store_stats stats;
};

/* Creates or opens the store, locks it and recovers it. Returns -EBUSY if it has another writer. On failure
 * store is closed. */
[[nodiscard]] int bm_store_open(struct bm_store *store, const struct bm_store_options *options,
				struct bm_error *err);
/* Releases the lock and frees the manifest. Accepts a closed store. */
void bm_store_close(struct bm_store *store);

/* Returns the committed cursor of the ring ring_name, or NULL if there is none. It is valid until the next
 * call that modifies store. */
struct bm_ring_cursor *bm_store_find_cursor(const struct bm_store *store, const char *ring_name);
/* Removes the cursor of the deleted ring ring_name. The next commit makes the removal durable. */
void bm_store_remove_cursor(struct bm_store *store, const char *ring_name);

/* Atomically commits cursor and profile, with the labels and times of window_template. Takes ownership of
 * cursor->checkpoint even on failure. After a failure, bm_store_recover() determines whether the commit took
 * effect. */
[[nodiscard]] int bm_store_commit(struct bm_store *store, const struct bm_profile *profile,
				  const struct bm_window *window_template, struct bm_ring_cursor *cursor,
				  struct bm_error *err);
/* If a commit has failed, reloads the manifest and deletes uncommitted windows; otherwise does nothing. Call
 * before reading cursors or modifying store. */
[[nodiscard]] int bm_store_recover(struct bm_store *store, struct bm_error *err);

/* Advances the commit ages to the current uptime, and saves them if a restart would otherwise lose more than
 * an hour. */
[[nodiscard]] int bm_store_update_ages(struct bm_store *store, struct bm_error *err);

/* Durably writes profile as window. With should_upload, also links it into the backlog, if the store has
 * one. */
[[nodiscard]] int bm_store_write_window(struct bm_store *store, const struct bm_window *window,
					const struct bm_profile *profile, bool should_upload,
					struct bm_error *err);
