/* bpf_sampler.h: loads the BPF programs and reads their records. Only one thread may be in bm_sampler_open()
 * at a time. */
#pragma once
#include "collector/sampling/perf_events.h"
#include "collector/sampling/translation_requests.h"
#include "common/perf_record_builder.h"

#define BM_BTF_FILE "/sys/kernel/btf/vmlinux"

struct bm_sampler;

/* Loads the programs and attaches them to events, which produce samples while they are enabled. Returns 0 and
 * sets *out to a sampler that the caller owns, or returns -errno. */
[[nodiscard]] int bm_sampler_open(const struct bm_collector_options *options,
				  const struct bm_perf_events *events, struct bm_sampler **out,
				  struct bm_error *err);
/* Unloads the programs and frees sampler. Accepts NULL. */
void bm_sampler_close(struct bm_sampler *sampler);
/* Attaches the sampling program to events after they were reopened. Returns 0 or -errno. */
[[nodiscard]] int bm_sampler_attach(struct bm_sampler *sampler, const struct bm_perf_events *events,
				    struct bm_error *err);
/* Updates the filter if the cgroup at path was recreated, as happens when a service restarts. */
void bm_sampler_update_cgroup(struct bm_sampler *sampler, const char *path);

/* Returns the walk service, which sampler owns, or NULL if the source is not the walker. */
struct bm_walk_service *bm_sampler_get_walk_service(const struct bm_sampler *sampler);
/* Returns a descriptor that signals an edge-triggered poller when the ring buffer is half full. */
int bm_sampler_get_fd(const struct bm_sampler *sampler);
/* Returns the current time on the records' clock, which differs from CLOCK_MONOTONIC in a time namespace. */
uint64_t bm_sampler_get_time(const struct bm_sampler *sampler);
/* Calls bm_walk_service_calibrate() if the source is the walker. */
void bm_sampler_calibrate_tsc(struct bm_sampler *sampler);
/* Passes the buffered samples and BM_RECORD_MEMBER records to sink, in approximate time order. Returns 0 or
 * -errno. */
[[nodiscard]] int bm_sampler_drain(struct bm_sampler *sampler, bm_record_fn *sink, void *context,
				   struct bm_error *err);
/* Returns the number of samples lost to a full ring buffer since the last call. */
uint64_t bm_sampler_consume_lost_count(struct bm_sampler *sampler);
/* Returns whether a CPU may have gone offline or come online since the last call. */
bool bm_sampler_consume_cpu_change(struct bm_sampler *sampler);
/* Tells the BPF programs the period of the sampling timers in nanoseconds, which limits the time of a walk.
 */
void bm_sampler_set_period(struct bm_sampler *sampler, uint64_t period);
/* Returns the number of child processes that were not sampled because the target set was full. */
uint64_t bm_sampler_count_lost_targets(const struct bm_sampler *sampler);

/* Adds pid to the target set, which filters samples for a command or a PID list. The BPF programs add
 * children and remove exited processes. Returns 0 or -errno. */
[[nodiscard]] int bm_sampler_add_target(struct bm_sampler *sampler, uint32_t pid, struct bm_error *err);
/* Returns whether pid is in the target set. */
bool bm_sampler_has_target(const struct bm_sampler *sampler, uint32_t pid);
/* Removes pid from the target set, if present. */
void bm_sampler_remove_target(struct bm_sampler *sampler, uint32_t pid);
/* Returns an arbitrary PID in the target set, or 0 if the set is empty. */
uint32_t bm_sampler_get_any_target(const struct bm_sampler *sampler);
