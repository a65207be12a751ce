/* service_builds.h: selects the builds of a service's binary by its file name. */
#pragma once
#include "aggregator/store/window_name.h"

/* Keeps those of windows whose key has a binary called file_name, in any directory. windows is sorted by key,
 * and is in store_directory. If none remains, returns -ENOENT and lists the file names that exist. */
[[nodiscard]] int bm_service_select_windows(const char *store_directory, const char *file_name,
					    bm_windows *windows, struct bm_error *err);

/* Returns 0 if all binaries of profile are one build. Otherwise lists the builds in err and returns
 * -ENOTUNIQ, or returns -ENOMEM. */
[[nodiscard]] int bm_service_check_single_build(const struct bm_profile *profile, struct bm_error *err);
