#include "collector/sampling/translation_requests.h"

#include "bpf/sampler.h"
#include "collector/sampling/perf_events.h"
#include "collector/sampling/provisional_walks.h"
#include "collector/sampling/register_capture.h"
#include "collector/walk/code_loader.h"
#include "collector/walk/cpu_features.h"
#include "common/util.h"

#include <bpf/libbpf.h>
#include <bpf/sampler.skel.h>
#include <sys/mman.h>

/* The translations per call, since requests may arrive faster than they are served. Further requests are
 * dropped; the next walk that reaches the instruction repeats its request. */
constexpr unsigned REQUESTS_MAX = 64;

struct bm_walk_service {
	struct bm_sampler_bpf *bpf;
	struct bm_code_loader loader;
	struct ring_buffer *requests;
	struct bm_capture *capture;
	struct bm_provisional_walks provisional_walks;
	uint64_t preemption_count_at_sweep;
	struct bm_tsc_calibration calibration;

	/* Valid during bm_walk_service_handle_requests(). */
	struct bm_translation_request translations[REQUESTS_MAX];
	unsigned translation_count;
};

int bm_walk_service_prepare(struct bm_sampler_bpf *bpf, struct bm_error *err)
{
	int cpu_count = bm_count_possible_cpus(err);

	if (cpu_count < 0)
		return cpu_count;
	bpf_map__set_max_entries(bpf->maps.walks, (uint32_t)cpu_count);
	bpf_map__set_max_entries(bpf->maps.preemptors, (uint32_t)cpu_count);
	bpf_map__set_value_size(bpf->maps.decode_trie, sizeof(struct bm_decode_trie));
	return 0;
}

static void set_walks_paused(void *context, bool is_paused)
{
	struct bm_sampler_bpf__bss *globals = ((struct bm_walk_service *)context)->bpf->bss;

	__atomic_store_n(&globals->walks_paused, is_paused, __ATOMIC_SEQ_CST);
	/* A walk cannot be preempted, and its time is bounded. */
	while (is_paused && __atomic_load_n(&globals->walks_running, __ATOMIC_SEQ_CST))
		continue;
}

/* Starts a requested preemptor, or queues a translation. */
static int receive_request(void *context, void *data, size_t size)
{
	struct bm_walk_service *service = context;

	if (size == sizeof(struct bm_preemptor_request))
		bm_capture_enable_cpu(service->capture, ((const struct bm_preemptor_request *)data)->cpu);
	else if (service->translation_count < REQUESTS_MAX)
		service->translations[service->translation_count++] =
			*(const struct bm_translation_request *)data;
	return 0;
}

/* Also runs during translations: a program's first one can take tens of milliseconds, and walks would end at
 * unknown values while a preemptor request waited for it. */
static void receive_requests(void *context)
{
	ring_buffer__consume(((struct bm_walk_service *)context)->requests);
}

int bm_walk_service_open(struct bm_sampler_bpf *bpf, const struct bm_logger *logger,
			 struct bm_walk_service **out, struct bm_error *err)
{
	struct bm_walk_service *service = calloc(1, sizeof(*service));

	if (!service)
		return bm_fail_memory(err);
	service->bpf = bpf;

	void *trie = mmap(nullptr, sizeof(struct bm_decode_trie), PROT_READ | PROT_WRITE, MAP_SHARED,
			  bpf_map__fd(bpf->maps.decode_trie), 0);

	if (trie != MAP_FAILED) {
		service->loader = (struct bm_code_loader){ .builder.trie = trie,
							   .set_paused = set_walks_paused,
							   .on_progress = receive_requests,
							   .context = service };
		service->requests = ring_buffer__new(bpf_map__fd(bpf->maps.collector_requests),
						     receive_request, service, nullptr);
	}

	int rc = service->requests
			 ? bm_capture_new(bpf, logger, &service->capture, err)
			 : bm_fail_errno(err, "cannot map the walker's decode trie or request buffer");

	if (rc)
		bm_walk_service_close(service);
	else
		*out = service;
	return rc;
}

void bm_walk_service_close(struct bm_walk_service *service)
{
	if (!service)
		return;
	bm_capture_free(service->capture);
	bm_provisional_free(&service->provisional_walks);
	bm_loader_free(&service->loader);
	ring_buffer__free(service->requests);
	if (service->loader.builder.trie)
		munmap(service->loader.builder.trie, sizeof(struct bm_decode_trie));
	free(service);
}

int bm_walk_service_get_fd(const struct bm_walk_service *service)
{
	return bpf_map__fd(service->bpf->maps.collector_requests);
}

int bm_walk_service_handle_requests(struct bm_walk_service *service, struct bm_error *err)
{
	int rc = 0;

	service->translation_count = 0;
	receive_requests(service);
	for (unsigned i = 0; rc >= 0 && i < service->translation_count; i++)
		rc = bm_loader_load_code(&service->loader, service->translations[i].pid,
					 service->translations[i].address, err);
	return MIN(rc, 0);
}

void bm_walk_service_handle_record(struct bm_walk_service *service, const struct perf_event_header *record)
{
	if (record->type == PERF_RECORD_MMAP2)
		bm_loader_invalidate_maps(&service->loader, bm_record_get_sample_id(record).pid);
	else if (record->type == PERF_RECORD_FORK)
		bm_loader_invalidate_maps(&service->loader, ((const struct bm_task_record *)record)->pid);
}

int bm_walk_service_read_path(struct bm_walk_service *service, const struct bm_sample_record *sample,
			      struct bm_walk_path *path, struct bm_error *err)
{
	memcpy(path, sample + 1, MIN(sample->header.size - sizeof(*sample), sizeof(*path)));
	return bm_loader_truncate_at_jit(&service->loader, sample->pid, sample->ip, path, err);
}

void bm_walk_service_sweep(struct bm_walk_service *service)
{
	uint64_t preemption_count = service->provisional_walks.added_count;

	bm_loader_evict_idle(&service->loader);
	bm_capture_sweep(service->capture, preemption_count != service->preemption_count_at_sweep);
	service->preemption_count_at_sweep = preemption_count;
}

struct bm_capture *bm_walk_service_get_capture(const struct bm_walk_service *service)
{
	return service->capture;
}

struct bm_provisional_walks *bm_walk_service_get_provisional_walks(struct bm_walk_service *service)
{
	return &service->provisional_walks;
}

void bm_walk_service_calibrate(struct bm_walk_service *service, uint64_t clock_offset)
{
	struct bm_sampler_bpf__bss *globals = service->bpf->bss;
	uint32_t index = !globals->tsc_calibration_index;

	globals->tsc_calibrations[index] =
		bm_cpu_update_calibration(&service->calibration, bm_cpu_read_clocks(clock_offset));
	__atomic_store_n(&globals->tsc_calibration_index, index, __ATOMIC_RELEASE);
}
