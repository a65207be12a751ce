/* read_options.h: the options shared by all readers of samples or windows. */
#pragma once
#include "aggregator/io/read_progress.h"
#include "aggregator/perf/sample_filter.h"
#include "common/error.h"

#include <stddef.h>

struct bm_read_options {
	unsigned threads; /* 0: one for each CPU that the process may use */
	const struct bm_logger *logger;
	struct bm_sample_filter filter;
	bool is_strict;		      /* An unusable input fails the run, instead of being skipped. */
	bool skips_contexts;	      /* The result needs no counts by calling context. */
	struct bm_progress *progress; /* may be NULL */
};
