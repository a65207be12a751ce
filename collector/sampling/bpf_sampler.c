#include "collector/sampling/bpf_sampler.h"

#include "collector/process/capabilities.h"
#include "collector/process/cgroup.h"
#include "collector/sampling/provisional_walks.h"
#include "common/util.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <bpf/sampler.skel.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* The bytes that a call stack adds to a record, with frame pointers. */
constexpr size_t TYPICAL_STACK_SIZE = 2048;

struct bm_sampler {
	struct bm_sampler_bpf *bpf;
	struct ring_buffer *buffer;
	struct bm_walk_service *walk_service;
	uint64_t clock_offset, reported_lost_count;
	/* Inode number of the cgroup. The kernel does not reuse it while the filter references the cgroup. */
	ino_t cgroup_inode;

	/* The arguments of bm_sampler_drain(), valid during that call. */
	bm_record_fn *sink;
	void *context;
	struct bm_error *err;
};

/* Global, because libbpf's print callback has no context parameter. */
static FILE *libbpf_log;

[[gnu::format(printf, 2, 0)]] static int write_libbpf_log(enum libbpf_print_level level, const char *format,
							  va_list args)
{
	return libbpf_log && level == LIBBPF_WARN ? vfprintf(libbpf_log, format, args) : 0;
}

/* Returns a ring buffer size that holds about 0.5 s of samples at frequency. */
static uint32_t compute_buffer_size(const struct bm_perf_events *events, unsigned frequency)
{
	static const size_t sizes[BM_SOURCE_COUNT] = {
		[BM_SOURCE_IP] = sizeof(struct bm_sample_record),
		[BM_SOURCE_HARDWARE] = sizeof(struct bm_branch_sample),
		[BM_SOURCE_WALK] = sizeof(struct bm_sample_record) + sizeof(struct bm_walk_path),
	};
	size_t record_size =
		sizes[events->source] + (events->rate_options.has_call_stacks ? TYPICAL_STACK_SIZE : 0);
	uint64_t required_size = (record_size + BPF_RINGBUF_HDR_SZ) * events->fds.count * frequency / 2;
	uint32_t size = BM_MIB;

	while (size < required_size && size < 16 * BM_MIB)
		size *= 2;
	return size;
}

static void configure_programs(struct bm_sampler_bpf *bpf, const struct bm_collector_options *options,
			       const struct bm_perf_events *events)
{
	enum bm_filter filter = options->target == BM_TARGET_ALL      ? BM_FILTER_ALL
				: options->target == BM_TARGET_CGROUP ? BM_FILTER_CGROUP
								      : BM_FILTER_PIDS;
	uint32_t size = compute_buffer_size(events, options->frequency);
	bool uses_walker = events->source == BM_SOURCE_WALK;

	bpf->rodata->config = (struct bm_sampler_config){
		.filter = filter,
		.reads_branches = events->source == BM_SOURCE_HARDWARE,
		.copies_stacks = options->has_call_stacks,
		.collector_pid = (uint32_t)getpid(),
		.wake_bytes = size / 2,
	};
	bpf_map__set_max_entries(bpf->maps.records, size);
	bpf_map__set_max_entries(bpf->maps.targets, filter == BM_FILTER_PIDS ? BM_TARGETS_MAX : 1);
	bpf_program__set_autoload(bpf->progs.on_fork, filter == BM_FILTER_PIDS);
	bpf_program__set_autoload(bpf->progs.on_task_exit, filter == BM_FILTER_PIDS);
	bpf_program__set_autoload(bpf->progs.on_tick, uses_walker);
	bpf_program__set_autoload(bpf->progs.on_resume, uses_walker);
	bpf_program__set_autoattach(bpf->progs.on_resume, false);
	bpf_program__set_autoload(bpf->progs.on_walk, uses_walker);
	bpf_program__set_autoload(bpf->progs.on_sample, !uses_walker && !options->has_call_stacks);
	bpf_program__set_autoload(bpf->progs.on_stack_sample, !uses_walker && options->has_call_stacks);
	bpf_program__set_autoload(bpf->progs.on_rename, filter == BM_FILTER_CGROUP);
}

static int set_cgroup(struct bm_sampler *sampler, const char *path, struct bm_error *err)
{
	int fd = bm_cgroup_open(path, err);
	struct stat status = {};
	const uint32_t key = 0;

	if (fd < 0)
		return fd;

	int rc = bpf_map_update_elem(bpf_map__fd(sampler->bpf->maps.target_cgroup), &key, &fd, BPF_ANY);

	if (!rc && !fstat(fd, &status))
		sampler->cgroup_inode = status.st_ino;
	close(fd);
	return rc ? bm_fail_privileged_call(err, rc, "filter by cgroup") : 0;
}

void bm_sampler_update_cgroup(struct bm_sampler *sampler, const char *path)
{
	struct bm_error ignored; /* If the cgroup was removed again, the next call retries. */
	struct stat status;

	if (!stat(path, &status) && status.st_ino != sampler->cgroup_inode)
		set_cgroup(sampler, path, &ignored);
}

static int forward_record(void *context, void *record, size_t)
{
	struct bm_sampler *sampler = context;

	if (sampler->walk_service)
		return bm_provisional_filter_record(
			bm_walk_service_get_provisional_walks(sampler->walk_service), record, sampler->sink,
			sampler->context, sampler->err);
	return sampler->sink(sampler->context, record, sampler->err);
}

static int load_programs(struct bm_sampler *sampler, const struct bm_collector_options *options,
			 const struct bm_perf_events *events, struct bm_error *err)
{
	LIBBPF_OPTS(bpf_test_run_opts, run_options);
	struct bm_sampler_bpf *bpf = bm_sampler_bpf__open();

	if (!bpf)
		return bm_fail_errno(err, "cannot open the BPF programs");
	sampler->bpf = bpf;
	configure_programs(bpf, options, events);

	bool uses_walker = events->source == BM_SOURCE_WALK;
	int rc = uses_walker ? bm_walk_service_prepare(bpf, err) : 0;

	if (rc)
		return rc;
	rc = bm_sampler_bpf__load(bpf);
	if (rc && !bm_is_permission_error(rc) && access(BM_BTF_FILE, R_OK))
		return bm_fail_errno(err,
				     "recording requires a kernel with CONFIG_DEBUG_INFO_BTF: " BM_BTF_FILE);
	if (rc == -EACCES)
		return bm_fail(err, rc,
			       "the kernel's verifier or a security module rejected the BPF programs");
	if (rc)
		return bm_fail_privileged_call(err, rc, "load the BPF programs");
	rc = bpf_prog_test_run_opts(bpf_program__fd(bpf->progs.read_collector_namespace), &run_options);
	sampler->clock_offset = bpf->bss->namespace_read_time - bm_read_clock(CLOCK_MONOTONIC);
	rc = rc ?: bm_sampler_bpf__attach(bpf);
	if (rc)
		return bm_fail_privileged_call(err, rc, "attach the BPF programs");
	sampler->buffer = ring_buffer__new(bpf_map__fd(bpf->maps.records), forward_record, sampler, nullptr);
	if (!sampler->buffer)
		return bm_fail_errno(err, "cannot map the BPF ring buffer");
	return uses_walker ? bm_walk_service_open(bpf, options->logger, &sampler->walk_service, err) : 0;
}

/* Buffers libbpf's warnings, and logs them only if they may explain a failure. */
static int load_and_log_warnings(struct bm_sampler *sampler, const struct bm_collector_options *options,
				 const struct bm_perf_events *events, struct bm_error *err)
{
	char *log = nullptr;
	size_t size;

	libbpf_log = open_memstream(&log, &size);
	if (!libbpf_log)
		return bm_fail_memory(err);
	libbpf_set_print(write_libbpf_log);

	int rc = load_programs(sampler, options, events, err);

	fclose(libbpf_log);
	libbpf_log = nullptr;
	/* EPERM means a missing privilege; the verifier returns other codes, including EACCES. */
	for (char *remaining = log, *line; rc && rc != -EPERM && (line = strsep(&remaining, "\n"));)
		if (line[0])
			bm_warn(options->logger, "%s", line);
	free(log);
	return rc;
}

int bm_sampler_attach(struct bm_sampler *sampler, const struct bm_perf_events *events, struct bm_error *err)
{
	const struct bpf_program *program = sampler->walk_service ? sampler->bpf->progs.on_tick
					    : events->rate_options.has_call_stacks
						    ? sampler->bpf->progs.on_stack_sample
						    : sampler->bpf->progs.on_sample;

	return bm_perf_events_control(events, PERF_EVENT_IOC_SET_BPF, (unsigned long)bpf_program__fd(program),
				      err);
}

int bm_sampler_open(const struct bm_collector_options *options, const struct bm_perf_events *events,
		    struct bm_sampler **out, struct bm_error *err)
{
	struct bm_sampler *sampler = calloc(1, sizeof(*sampler));

	if (!sampler)
		return bm_fail_memory(err);

	int rc = load_and_log_warnings(sampler, options, events, err);

	if (!rc && options->target == BM_TARGET_CGROUP)
		rc = set_cgroup(sampler, options->cgroup, err);
	rc = rc ?: bm_sampler_attach(sampler, events, err);
	if (rc)
		bm_sampler_close(sampler);
	else
		*out = sampler;
	return rc;
}

void bm_sampler_close(struct bm_sampler *sampler)
{
	if (!sampler)
		return;
	bm_walk_service_close(sampler->walk_service);
	ring_buffer__free(sampler->buffer);
	bm_sampler_bpf__destroy(sampler->bpf);
	free(sampler);
}

struct bm_walk_service *bm_sampler_get_walk_service(const struct bm_sampler *sampler)
{
	return sampler->walk_service;
}

int bm_sampler_get_fd(const struct bm_sampler *sampler)
{
	return bpf_map__fd(sampler->bpf->maps.records);
}

uint64_t bm_sampler_get_time(const struct bm_sampler *sampler)
{
	return bm_read_clock(CLOCK_MONOTONIC) + sampler->clock_offset;
}

void bm_sampler_calibrate_tsc(struct bm_sampler *sampler)
{
	if (sampler->walk_service)
		bm_walk_service_calibrate(sampler->walk_service, sampler->clock_offset);
}

int bm_sampler_drain(struct bm_sampler *sampler, bm_record_fn *sink, void *context, struct bm_error *err)
{
	sampler->sink = sink;
	sampler->context = context;
	sampler->err = err;

	int count = ring_buffer__consume(sampler->buffer);

	return MIN(count, 0);
}

uint64_t bm_sampler_consume_lost_count(struct bm_sampler *sampler)
{
	uint64_t lost_count = __atomic_load_n(&sampler->bpf->bss->lost_samples, __ATOMIC_RELAXED) -
			      sampler->reported_lost_count;

	sampler->reported_lost_count += lost_count;
	return lost_count;
}

bool bm_sampler_consume_cpu_change(struct bm_sampler *sampler)
{
	return __atomic_exchange_n(&sampler->bpf->bss->cpu_changes, 0, __ATOMIC_RELAXED);
}

void bm_sampler_set_period(struct bm_sampler *sampler, uint64_t period)
{
	__atomic_store_n(&sampler->bpf->bss->timer_period, period, __ATOMIC_RELAXED);
}

uint64_t bm_sampler_count_lost_targets(const struct bm_sampler *sampler)
{
	return __atomic_load_n(&sampler->bpf->bss->lost_targets, __ATOMIC_RELAXED);
}

int bm_sampler_add_target(struct bm_sampler *sampler, uint32_t pid, struct bm_error *err)
{
	const uint8_t present = 1;

	if (bpf_map_update_elem(bpf_map__fd(sampler->bpf->maps.targets), &pid, &present, BPF_ANY))
		return bm_fail_errno(err, "cannot add process %u to the target set (limit: %d processes)",
				     pid, BM_TARGETS_MAX);
	return 0;
}

bool bm_sampler_has_target(const struct bm_sampler *sampler, uint32_t pid)
{
	uint8_t present;

	return !bpf_map_lookup_elem(bpf_map__fd(sampler->bpf->maps.targets), &pid, &present);
}

void bm_sampler_remove_target(struct bm_sampler *sampler, uint32_t pid)
{
	bpf_map_delete_elem(bpf_map__fd(sampler->bpf->maps.targets), &pid);
}

uint32_t bm_sampler_get_any_target(const struct bm_sampler *sampler)
{
	uint32_t pid = 0;

	return bpf_map_get_next_key(bpf_map__fd(sampler->bpf->maps.targets), nullptr, &pid) ? 0 : pid;
}
