/* reader.h: lists and fetches the files in the archives of stores and buckets. */
#pragma once
#include "aggregator/s3/config.h"
#include "common/profile/archive_entry.h"

struct bm_archive_options {
	struct bm_s3_options s3;
	_Atomic uint64_t deadline; /* as for bm_s3_client_open() */
};

/* Returns the archives of the count locations. locations and options must outlive the result, which needs no
 * cleanup. Nothing is read until the archives are searched. */
struct bm_archives bm_archives_make(const char *const *locations, size_t count,
				    const struct bm_archive_options *options);
